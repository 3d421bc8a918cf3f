"""What the `cpu` probe knows beyond its tallies of waits. Each fact is about one process in one batch."""

from dataclasses import dataclass

from otel_lens.model.owner import Owner


@dataclass(frozen=True, slots=True)
class CpuUse:
    owner: Owner
    user_ns: int
    system_ns: int


@dataclass(frozen=True, slots=True)
class CpuHeld:
    """The part of a process's wait during which `holder` had the CPU, estimated from samples."""

    owner: Owner
    #: It need not be watched.
    holder: Owner
    #: Whether the holder is part of the same workload, or of the same job, as a build's compilers are.
    own: bool
    wait_ns: int


@dataclass(frozen=True, slots=True)
class CpuThrottled:
    """The part of a process's wait that a quota caused."""

    owner: Owner
    cgroup: str
    #: In CPUs.
    quota: float
    wait_ns: int


@dataclass(frozen=True, slots=True)
class SystemCall:
    """The part of a process's system time that was seen to go to one call."""

    owner: Owner
    name: str
    system_ns: int


@dataclass(frozen=True, slots=True)
class ThreadPool:
    """Several threads of a process waited for a CPU, and a numerical library started them."""

    owner: Owner
    library: str
    #: The environment variable that sizes the pool.
    variable: str
    #: Those that waited, the pool's caller included.
    threads: int
    #: The CPUs that any of the process's threads may use.
    affinity: frozenset[int]
