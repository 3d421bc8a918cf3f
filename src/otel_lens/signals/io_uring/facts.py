"""What the `io_uring` probe knows beyond its tallies."""

from dataclasses import dataclass

from otel_lens.model.owner import Owner


@dataclass(frozen=True, slots=True)
class Submitter:
    """One thread's submissions during a batch."""

    owner: Owner
    #: Tells a process's threads apart. It is text so that a whole life does not add it up.
    thread: str
    requests: int
    #: Summed over requests: how many were in flight on the ring with each, itself included.
    depth: int
    #: From one submission to the next, summed, and the parts of that on a CPU and waiting for one.
    elapsed_ns: int
    ran_ns: int
    waited_ns: int
    #: Sampled at timer ticks, so only their ratio is of use.
    user_ns: int
    system_ns: int
    #: On rings with SQPOLL or IOPOLL, whose threads spin in the kernel when they have nothing to do.
    polled_requests: int
    #: Direct reads and writes of plain buffers that are not in huge pages.
    pinned_requests: int
    pinned_size: int
    pinned_pages: int
    #: The pinning that could be timed, which is that of each request's first bio.
    timed_ns: int
    timed_size: int
