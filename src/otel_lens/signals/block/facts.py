"""What the `block` probe knows beyond its tallies."""

from collections.abc import Sequence
from dataclasses import dataclass

from otel_lens.model.facts import Summable


@dataclass(frozen=True, slots=True)
class DiskLoad(Summable):
    """One disk's work during a batch, for everyone, watched or not."""

    device: str
    requests: int
    size: int
    #: Summed over requests, each from its creation to its completion.
    request_ns: int
    #: Time with any request in flight, so `request_ns / active_ns` is the queue's depth.
    active_ns: int

    @property
    def identity(self) -> str:
        return self.device

    @classmethod
    def summed(cls, facts: Sequence["DiskLoad"]) -> "DiskLoad":
        return cls(
            device=facts[0].device,
            requests=sum(fact.requests for fact in facts),
            size=sum(fact.size for fact in facts),
            request_ns=sum(fact.request_ns for fact in facts),
            active_ns=sum(fact.active_ns for fact in facts),
        )
