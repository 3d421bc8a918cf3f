"""Which library started a process's waiting threads, or the process itself.

The C library keeps each thread's start routine in its descriptor, beside the thread pointer. So a pool is
known by who made it, whether it spins in user space or in system calls, and a library that is merely loaded
is never blamed for the application's own threads.
"""

import contextlib
import math
import os
import platform
import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_lens.model import Owner
from otel_lens.model.bounded import BoundedDict
from otel_lens.sensor.discovery import Discovery
from otel_lens.signals.cpu.facts import Shape, ThreadPool
from otel_lens.workload import mappings, memory
from otel_lens.workload.failure import ReadError

#: glibc's `struct pthread` has its start routine within this many bytes: above the thread pointer on
#: x86-64, and beneath it on arm64.
_DESCRIPTOR = 1792
_DESCRIPTOR_AT = 0 if platform.machine() == "x86_64" else -_DESCRIPTOR
_LOOK_AGAIN_S = 10
_FIRST_PAUSE_S = 0.4
_MOST_KEPT = 1024
_MOST_THREADS = 32
#: Samples cannot show all of a large pool, so this many threads are taken to fill any number of CPUs.
_MANY = 8
#: Teams of two are half the application's own threads, which also wait between the parallel regions.
_LEAST_TEAMS_SHARE = 0.15


class _Kind(NamedTuple):
    """Whose pool it is, and what sizes it."""

    library: str
    variable: str
    shape: Shape = "threads"


_OPENMP = r"lib(gomp|iomp5|omp)\b"
_OPENBLAS = r"lib(scipy_)?openblas"
#: The library that starts the threads, another that must be loaded, and the pool that they then are.
_POOLS = (
    (_OPENBLAS, "", _Kind("OpenBLAS", "OPENBLAS_NUM_THREADS")),
    (_OPENMP, r"libtorch_cpu\b", _Kind("PyTorch", "OMP_NUM_THREADS")),
    (_OPENMP, r"libmkl_(intel|gnu)_thread\b", _Kind("MKL", "MKL_NUM_THREADS")),
    (_OPENMP, "", _Kind("OpenMP", "OMP_NUM_THREADS")),
    (r"(lib)?onnxruntime", "", _Kind("ONNX Runtime", "SessionOptions.intra_op_num_threads", "session")),
)
_STARTERS = re.compile(f"/({'|'.join(starter for starter, _, _ in _POOLS)})".encode())
#: OpenMP starts a team for each thread that calls it. The other libraries have one pool in a process.
_TEAMED = {kind for starter, _, kind in _POOLS if starter == _OPENMP}
#: The pools of processes, by the name that each worker gives itself.
_WORKERS = {b"pt_data_worker": _Kind("DataLoader", "num_workers", "worker")}


def _kind_of(starters: Collection[str], loaded: Collection[str]) -> _Kind | None:
    """Returns the pool that a thread belongs to, given the libraries that started it."""
    for starter, user, kind in _POOLS:
        if any(re.match(starter, name) for name in starters) and any(re.match(user, n) for n in loaded):
            return kind
    return None


def _affinities(pid: int) -> list[set[int]]:
    """Returns the CPUs that each thread of a process may use. OpenMP may bind each thread to its own."""
    found = []
    with contextlib.suppress(OSError):
        for tid in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found.append(os.sched_getaffinity(int(tid)))
    return found


class _Found(NamedTuple):
    """What the discovery thread found in a process, and the owner that the process had then."""

    owner: Owner
    #: By thread pointer. None is a thread of the application's own.
    kinds: dict[int, _Kind | None]
    cpus: frozenset[int]
    threads: int


@dataclass(slots=True)
class _Candidate:
    """A process that may have a thread pool. The loop fills it in, and the discovery thread sets `found`."""

    owner: Owner
    thread_pointers: tuple[int, ...] = ()
    looked: float = -math.inf
    #: How soon it may be inspected again for threads that are new. It doubles, as some never stop coming.
    pause_s: float = _FIRST_PAUSE_S
    found: _Found | None = None


class Pools:
    """Finds the pools whose threads, or worker processes, wait for a CPU."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        #: By pid. Only the loop changes the dictionary; the discovery thread only looks entries up.
        self._candidates: BoundedDict[int, _Candidate] = BoundedDict(_MOST_KEPT)

    def of(self, owner: Owner, usage: Any, duration_ns: int) -> ThreadPool | None:
        """Returns the pool that a process has or is part of, if that waited for a CPU during the tick."""
        if 10 * usage.sums.waited < duration_ns or not owner.pid:
            return None
        if usage.threads > 1 and (pool := self._of_threads(owner, owner.pid, usage)):
            return pool
        if kind := _WORKERS.get(usage.name.text):
            with contextlib.suppress(OSError):  # it has ended
                cpus = frozenset(os.sched_getaffinity(owner.pid))
                return ThreadPool(owner, kind.library, kind.variable, 1, cpus, kind.shape)
        return None

    def _of_threads(self, owner: Owner, pid: int, usage: Any) -> ThreadPool | None:
        """Returns the pool that this tick's waiting threads belong to.

        The process is inspected in the discovery thread, so the first answer comes a tick later.
        """
        candidate = self._candidates.setdefault(pid, _Candidate(owner))
        if candidate.owner != owner:  # the pid has a new owner
            candidate = self._candidates[pid] = _Candidate(owner)
        found, sampled = candidate.found, tuple(filter(None, usage.thread_pointers))
        known = [found.kinds[pointer] for pointer in sampled if pointer in found.kinds] if found else []
        age_s = time.monotonic() - candidate.looked
        if age_s >= (candidate.pause_s if len(known) < len(sampled) else _LOOK_AGAIN_S):
            candidate.looked, candidate.thread_pointers = time.monotonic(), sampled
            candidate.pause_s = min(2 * candidate.pause_s, _LOOK_AGAIN_S)
            self._discovery.later(0, self._look, pid)
        if not found or not found.cpus or not any(known):
            return None
        [(kind, samples)] = Counter(filter(None, known)).most_common(1)
        members = Counter(found.kinds.values())
        # A server's own threads may wait beside a pool of the right size, which has a CPU to spare.
        teams = kind in _TEAMED and members[None] > 1 and members[kind] >= min(max(len(found.cpus), 2), _MANY)
        if samples <= len(known) * (_LEAST_TEAMS_SHARE if teams else 0.5):
            return None
        threads = min(usage.threads, found.threads)
        shape = "teams" if teams else kind.shape
        return ThreadPool(owner, kind.library, kind.variable, threads, found.cpus, shape)

    def _look(self, pid: int) -> None:
        if not (candidate := self._candidates.get(pid)):
            return
        if not mappings.mentions(pid, _STARTERS):  # as in most processes, so spare them the parsing
            candidate.found = _Found(
                candidate.owner, dict.fromkeys(candidate.thread_pointers), frozenset(), 0
            )
            return
        code = [mapping for mapping in mappings.read(pid, b".so") if mapping.executable]
        loaded, kinds = [one.name for one in code], {}
        earlier = candidate.found.kinds if candidate.found else ()
        for pointer in list(dict.fromkeys((*candidate.thread_pointers, *earlier)))[:_MOST_THREADS]:
            with contextlib.suppress(ReadError):  # the thread has ended
                words = sorted(memory.words(pid, pointer + _DESCRIPTOR_AT, _DESCRIPTOR // 8))
                starters = [
                    one.name for one in code if bisect_left(words, one.start) < bisect_left(words, one.end)
                ]
                kinds[pointer] = _kind_of(starters, loaded)
        each = _affinities(pid)
        candidate.found = _Found(candidate.owner, kinds, frozenset().union(*each), len(each))
