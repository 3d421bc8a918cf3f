"""Which library started a process's waiting threads.

The C library keeps each thread's start routine in its descriptor, beside the thread pointer. So a pool is
known by who made it, whether it spins in user space or in system calls, and a library that is merely loaded
is never blamed for the application's own threads.
"""

import contextlib
import os
import platform
import re
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_lens.model import Owner
from otel_lens.model.bounded import BoundedDict
from otel_lens.sensor.discovery import Discovery
from otel_lens.signals.cpu.facts import ThreadPool
from otel_lens.workload import mappings, memory
from otel_lens.workload.failure import ReadError

#: glibc's `struct pthread` has its start routine within this many bytes: above the thread pointer on
#: x86-64, and beneath it on arm64.
_DESCRIPTOR = 1792
_DESCRIPTOR_AT = 0 if platform.machine() == "x86_64" else -_DESCRIPTOR
_LOOK_AGAIN_S = 10
_MOST_KEPT = 1024

_OPENMP = r"lib(gomp|iomp5|omp)\b"
_OPENBLAS = r"lib(scipy_)?openblas"
#: The library that starts the threads, another that must be loaded, the pool's name and its variable.
_POOLS = (
    (_OPENBLAS, "", "OpenBLAS", "OPENBLAS_NUM_THREADS"),
    (_OPENMP, r"libtorch_cpu\b", "PyTorch", "OMP_NUM_THREADS"),
    (_OPENMP, r"libmkl_(intel|gnu)_thread\b", "MKL", "MKL_NUM_THREADS"),
    (_OPENMP, "", "OpenMP", "OMP_NUM_THREADS"),
)


def _name_pool(starters: Collection[str], loaded: Collection[str]) -> tuple[str, str] | None:
    """Returns a pool's name and the variable that sizes it, given the libraries that started its threads."""
    for starter, user, library, variable in _POOLS:
        if any(re.match(starter, name) for name in starters) and any(re.match(user, n) for n in loaded):
            return library, variable
    return None


def _affinity(pid: int) -> frozenset[int]:
    """Returns the CPUs that any thread of a process may use. OpenMP may bind each thread to its own."""
    cpus: set[int] = set()
    with contextlib.suppress(OSError):
        for tid in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(int(tid))
    return frozenset(cpus)


class _Found(NamedTuple):
    """A pool that the discovery thread found, and the owner that its process had then."""

    owner: Owner
    library: str
    variable: str
    cpus: frozenset[int]


@dataclass(slots=True)
class _Candidate:
    """A process that may have a thread pool. The loop fills it in, and the discovery thread sets `found`."""

    owner: Owner
    thread_pointers: tuple[int, ...] = ()
    #: When it may next be inspected.
    due: float = 0
    found: _Found | None = None


class Pools:
    """Finds the thread pools of processes in which several threads wait for a CPU."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        #: By pid. Only the loop changes the dictionary; the discovery thread only looks entries up.
        self._candidates: BoundedDict[int, _Candidate] = BoundedDict(_MOST_KEPT)

    def of(self, owner: Owner, usage: Any, duration_ns: int) -> ThreadPool | None:
        """Returns the process's pool if several of its threads waited for a CPU during the tick.

        The process is inspected in the discovery thread, so the first answer comes a tick later.
        """
        if usage.threads < 2 or 10 * usage.sums.waited < duration_ns or not owner.pid:
            return None
        candidate = self._candidates.setdefault(owner.pid, _Candidate(owner))
        if candidate.owner != owner:  # the pid has a new owner, but keeps its place in the order of eviction
            candidate.owner, candidate.due, candidate.found = owner, 0, None
        found = candidate.found
        if time.monotonic() >= candidate.due:
            candidate.due = time.monotonic() + _LOOK_AGAIN_S
            candidate.thread_pointers = tuple(filter(None, usage.thread_pointers))
            self._discovery.later(0, self._look, owner.pid)
        if not found or found.owner != owner:
            return None
        return ThreadPool(owner, found.library, found.variable, usage.threads, found.cpus)

    def _look(self, pid: int) -> None:
        if not (candidate := self._candidates.get(pid)):
            return
        owner = candidate.owner
        code = [mapping for mapping in mappings.read(pid, b"/lib") if mapping.executable]
        pools: Counter[tuple[str, str] | None] = Counter()
        for pointer in candidate.thread_pointers:
            with contextlib.suppress(ReadError):  # the thread has ended
                words = list(filter(None, memory.words(pid, pointer + _DESCRIPTOR_AT, _DESCRIPTOR // 8)))
                starters = [one.name for one in code if any(one.start <= word < one.end for word in words)]
                pools[_name_pool(starters, [one.name for one in code])] += 1
        # A server's own threads may wait beside a pool of the right size.
        pool = max(filter(None, pools), key=pools.__getitem__) if 2 * pools[None] < pools.total() else None
        affinity = _affinity(pid)
        candidate.found = _Found(owner, *pool, affinity) if pool and affinity else None
