"""What the `block` probe knows beyond its tallies."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DiskLoad:
    """One disk's work during a batch, for everyone, watched or not."""

    device: str
    requests: int
    size: int
    #: Summed over requests, each from its creation to its completion.
    request_ns: int
    #: Time with any request in flight, so `request_ns / active_ns` is the queue's depth.
    active_ns: int
