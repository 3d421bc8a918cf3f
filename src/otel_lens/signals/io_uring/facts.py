"""What the `io_uring` probe knows beyond its tallies."""

from collections.abc import Sequence
from dataclasses import dataclass

from otel_lens.model.facts import Summable
from otel_lens.model.owner import Owner


@dataclass(frozen=True, slots=True)
class Submitter(Summable):
    """One thread's submissions during a batch."""

    owner: Owner
    #: Identifies the thread within its process.
    thread: str
    requests: int
    #: Summed over requests: how many were in flight on the ring with each, itself included.
    depth: int
    #: The time from each submission to the next, summed, and how much of it was on a CPU or waiting for one.
    elapsed_ns: int
    ran_ns: int
    waited_ns: int
    #: Sampled at timer ticks, so only their ratio is of use.
    user_ns: int
    system_ns: int
    #: Requests on rings with SQPOLL or IOPOLL, whose threads spin in the kernel when they have nothing to do.
    polled_requests: int
    #: Direct reads and writes of plain buffers that are not in huge pages.
    pinned_requests: int
    pinned_size: int
    pinned_pages: int
    #: The time and bytes of the pinning that could be timed, which is that of each request's first bio.
    timed_ns: int
    timed_size: int

    @property
    def identity(self) -> tuple[Owner, str]:
        return self.owner, self.thread

    @classmethod
    def summed(cls, facts: Sequence["Submitter"]) -> "Submitter":
        return cls(
            owner=facts[0].owner,
            thread=facts[0].thread,
            requests=sum(fact.requests for fact in facts),
            depth=sum(fact.depth for fact in facts),
            elapsed_ns=sum(fact.elapsed_ns for fact in facts),
            ran_ns=sum(fact.ran_ns for fact in facts),
            waited_ns=sum(fact.waited_ns for fact in facts),
            user_ns=sum(fact.user_ns for fact in facts),
            system_ns=sum(fact.system_ns for fact in facts),
            polled_requests=sum(fact.polled_requests for fact in facts),
            pinned_requests=sum(fact.pinned_requests for fact in facts),
            pinned_size=sum(fact.pinned_size for fact in facts),
            pinned_pages=sum(fact.pinned_pages for fact in facts),
            timed_ns=sum(fact.timed_ns for fact in facts),
            timed_size=sum(fact.timed_size for fact in facts),
        )
