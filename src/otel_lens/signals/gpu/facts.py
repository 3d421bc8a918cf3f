"""What the `gpu` probe tells the rules, once a batch."""

from dataclasses import dataclass

from otel_lens.model.owner import Owner


@dataclass(frozen=True, slots=True)
class Growth:
    """What a GPU's memory in use has gained over its last few rises."""

    size: int
    #: The process that took half of that or more, watched or not.
    pid: int | None


@dataclass(frozen=True, slots=True)
class GpuHealth:
    """One GPU now. What NVML does not offer is None."""

    index: int
    #: Why its clocks are held down, as in `semconv.gpu.REASONS`.
    reasons: tuple[str, ...] = ()
    idle: bool = False
    celsius: int | None = None
    used: int | None = None
    size: int | None = None
    #: Only when its use has just risen again, as a leak's does.
    growth: Growth | None = None
    #: The watched processes on it with their bytes, the largest first.
    holders: tuple[tuple[Owner, int], ...] = ()


@dataclass(frozen=True, slots=True)
class GpuShare:
    """How busy a process's own GPU was, whoever kept it so."""

    owner: Owner
    gpu: str
    duration_ns: int
    busy_ns: int


@dataclass(frozen=True, slots=True)
class HostWork:
    """What a CUDA process and its descendants, the workers, did on the host."""

    owner: Owner
    duration_ns: int
    #: The part of the duration that the figures below cover: none as it is first seen, or once it is gone.
    measured_ns: int = 0
    own_cpu_ns: int = 0
    own_kernel_ns: int = 0
    workers_cpu_ns: int = 0
    #: The time that main threads which mostly want a CPU waited for one.
    own_queued_ns: int = 0
    workers_queued_ns: int = 0
    page_faults: int = 0
    #: The number of workers, times `measured_ns`.
    workers_ns: int = 0
    #: The part of its own CPU time that was inside CUDA calls.
    spinning_ns: int = 0
    #: It launched and copied nothing.
    quiet: bool = False


@dataclass(frozen=True, slots=True)
class HostWait:
    """What the main thread of a CUDA process, or of its workers, was found waiting for."""

    owner: Owner
    by_workers: bool
    #: `storage`, `network`, `pipe`, `poll`, `lock`, `child`, `sleep` or `stopped`.
    cause: str
    duration_ns: int


@dataclass(frozen=True, slots=True)
class DiskUse:
    """The time that the reads of a CUDA process and its workers spent at one disk."""

    owner: Owner
    device: str
    duration_ns: int
