"""What the `cpu` probe knows beyond its tallies of waits. Each fact is about one process in one batch."""

from dataclasses import dataclass
from typing import Literal

from otel_lens.model.owner import Owner

Shape = Literal["threads", "session", "teams", "worker"]


@dataclass(frozen=True, slots=True)
class CpuUse:
    """A process's time on a CPU."""

    owner: Owner
    user_ns: int
    system_ns: int


@dataclass(frozen=True, slots=True)
class CpuHeld:
    """The part of a process's wait during which `holder` had the CPU, estimated from samples."""

    owner: Owner
    #: The process that had the CPU. It may be one that is not watched.
    holder: Owner
    #: Whether the holder is part of the same workload, or of the same job, as a build's compilers are.
    own: bool
    wait_ns: int


@dataclass(frozen=True, slots=True)
class CpuThrottled:
    """The part of a process's wait that a quota caused."""

    owner: Owner
    cgroup: str
    #: The quota, as a number of CPUs.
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
    """A library's pool in one process that waited for a CPU: several threads, or one worker process."""

    owner: Owner
    library: str
    #: The environment variable, or the library's own setting, that sizes the pool.
    variable: str
    #: The number of threads that waited, including the one that calls into the pool.
    threads: int
    #: The CPUs that any of the process's threads may use.
    affinity: frozenset[int]
    #: `threads` are sized by a `variable`, and `session` threads by a setting in the code. In `teams`, each
    #: of the application's threads has a pool. A `worker` is one of a pool of processes.
    shape: Shape = "threads"
