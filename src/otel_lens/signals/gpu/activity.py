"""What each CUDA process did in a window, with its workers, and which state that puts it in."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from otel_lens.model import Owner, Tally, Value
from otel_lens.semconv import cuda, gpu
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.signals.cuda.facts import OpenCall
from otel_lens.signals.gpu.facts import DiskUse, GpuShare, HostWait, HostWork
from otel_lens.verdicts.window import Window

#: `OpenCall` is read too, but left out of this so that a life, which would sum its ages, does not keep it.
READS = (cuda.CALL, HostWork, HostWait, GpuShare, DiskUse)

BUSY, QUIET = 0.8, 0.2
_COMPUTING, _IDLE = 0.5, 0.05
#: A loop that spends this much of its CPU time in the kernel, and touches no new memory, polls.
_POLLING, _FAULTS_A_SECOND = 0.25, 100

Key = TypeVar("Key")


@dataclass(slots=True)
class Activity:
    """Shares are of the time that the process was seen. CPU time is in cores."""

    owner: Owner
    seconds: float = 0.0
    calls: list[Tally] = field(default_factory=list)
    in_a_call: bool = False
    launches: int = 0
    copies: list[Tally] = field(default_factory=list)
    copying: float = 0.0
    waiting_for_gpu: float = 0.0
    #: Its GPU, how busy that was, and for how many seconds that is known.
    gpu: str = ""
    busy: float | None = None
    busy_seconds: float = 0.0
    #: Outside CUDA calls; None if `/proc` was not read. Computing leaves out polling too.
    cpu: float | None = None
    own_computing: float = 0.0
    workers_computing: float = 0.0
    workers: int = 0
    polling: float = 0.0
    #: By cause. For workers, the share of all their time.
    own_waits: dict[str, float] = field(default_factory=dict)
    workers_waits: dict[str, float] = field(default_factory=dict)
    disk: str = ""

    @property
    def computing(self) -> float:
        return self.own_computing + self.workers_computing

    @property
    def state(self) -> str | None:
        """The first match wins. None while too little is known."""
        if self.cpu is not None and self.cpu < _IDLE and not (self.calls or self.in_a_call or self._feeds):
            return gpu.GPU_IDLE
        if self.copying >= 0.3 and (self.busy or 0) < BUSY:
            return gpu.GPU_TRANSFER_BOUND
        if (self.busy or 0) >= BUSY:
            return gpu.GPU_BOUND
        if self.busy is not None and self.computing >= _COMPUTING:
            return gpu.GPU_MIXED if self.busy >= QUIET else gpu.GPU_CPU_BOUND
        return gpu.GPU_WAITING if self.cpu is not None or self.waiting_for_gpu >= 0.5 else None

    @property
    def _feeds(self) -> bool:
        """One that is stuck on storage makes no calls either, but is not idle."""
        return max(self.own_waits.get("storage", 0), self.workers_waits.get("storage", 0)) >= 0.5

    @property
    def evidence(self) -> dict[str, Value]:
        evidence: dict[str, Value] = {
            "pid": self.owner.pid or 0,
            "launches": self.launches,
            "copying": self.copying,
            "waiting_for_gpu": self.waiting_for_gpu,
        }
        if self.busy is not None:
            evidence |= {"gpu": self.gpu, "busy": self.busy}
        if self.cpu is not None:
            evidence |= {
                "computing": self.computing,
                "own_computing": self.own_computing,
                "workers_computing": self.workers_computing,
                "workers": self.workers,
            }
        return evidence


def commonest(weights: dict[Key, Any]) -> Key | None:
    return max(weights, key=weights.__getitem__, default=None)


@functools.lru_cache(maxsize=1)
def activities(window: Window) -> list[Activity]:
    """Worked out once for all the rules that ask about one window."""
    seen: defaultdict[Owner, defaultdict[object, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for source in READS:
        items: list[Any] = window.tallies(source) if isinstance(source, str) else window.facts(source)
        for item in items:
            seen[item.owner][source].append(item)
    for call in window.ticks()[-1].facts(OpenCall):
        seen[call.owner][OpenCall].append(call)
    return [_activity(owner, its, window.seconds) for owner, its in seen.items() if owner.pid]


def _activity(owner: Owner, its: dict[object, list[Any]], window_s: float) -> Activity:
    seen_ns = sum(work.duration_ns for work in its[HostWork]) or window_s * 1e9
    seen_ns = max(seen_ns, 1e9)
    calls = [tally for tally in its[cuda.CALL] if ERROR_TYPE not in tally.attributes]
    found = Activity(owner, seen_ns / 1e9, calls, bool(its[OpenCall]))
    found.launches = sum(t.totals.count for t in calls if t.attributes.get(cuda.OPERATION) == cuda.LAUNCH)
    found.copies = [
        t for t in calls if t.attributes.get(cuda.DIRECTION, cuda.DEVICE_TO_DEVICE) != cuda.DEVICE_TO_DEVICE
    ]
    found.copying = min(sum(t.totals.busy_ns - t.totals.queue_ns for t in found.copies) / seen_ns, 1.0)
    open_ns = sum(min(call.age_ns, seen_ns) for call in its[OpenCall])
    found.waiting_for_gpu = min((sum(t.totals.queue_ns for t in calls) + open_ns) / seen_ns, 1.0)

    if known_ns := sum(share.duration_ns for share in its[GpuShare]):
        found.busy = sum(share.busy_ns for share in its[GpuShare]) / known_ns
        found.busy_seconds = known_ns / 1e9
        found.gpu = max(its[GpuShare], key=lambda share: share.busy_ns).gpu
    if sum(work.measured_ns for work in its[HostWork]):
        _add_host(found, its, open_ns)
    return found


def _sum(works: list[HostWork], name: str) -> int:
    return sum(getattr(work, name) for work in works)


def _outside_calls_ns(works: list[HostWork], open_ns: float) -> float:
    """Its time on a CPU outside CUDA calls, and a like share of its wait for one."""
    cpu_ns, queued_ns = _sum(works, "own_cpu_ns"), _sum(works, "own_queued_ns")
    outside = 1 - _sum(works, "spinning_ns") / cpu_ns if cpu_ns else 1
    return max(outside * (cpu_ns + queued_ns) - open_ns, 0)


def _polls(quiet: list[HostWork]) -> bool:
    return (
        _sum(quiet, "own_kernel_ns") > _POLLING * _sum(quiet, "own_cpu_ns")
        and _sum(quiet, "page_faults") < _FAULTS_A_SECOND * _sum(quiet, "measured_ns") / 1e9
    )


def _add_host(found: Activity, its: dict[object, list[Any]], open_ns: float) -> None:
    works: list[HostWork] = its[HostWork]
    measured_ns, workers_ns = _sum(works, "measured_ns"), _sum(works, "workers_ns")
    own = _outside_calls_ns(works, open_ns) / measured_ns
    if _polls(quiet := [work for work in works if work.quiet]):
        found.polling = min(_outside_calls_ns(quiet, open_ns) / measured_ns, own)
    found.own_computing = own - found.polling
    found.workers_computing = (_sum(works, "workers_cpu_ns") + _sum(works, "workers_queued_ns")) / measured_ns
    found.cpu = own + found.workers_computing
    found.workers = round(workers_ns / measured_ns)
    for wait in its[HostWait]:
        waits = found.workers_waits if wait.by_workers else found.own_waits
        whole_ns = workers_ns if wait.by_workers else measured_ns
        waits[wait.cause] = waits.get(wait.cause, 0) + wait.duration_ns / whole_ns
    disks: Counter[str] = Counter()
    for use in its[DiskUse]:
        disks[use.device] += use.duration_ns
    found.disk = commonest(disks) or ""
