"""What a container did while one of its spans had its work done elsewhere."""

import functools
import time
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from otel_lens.model import Attributes, Batch, Interval, Owner, Tally
from otel_lens.semconv import cpu
from otel_lens.semconv import time_budget as names
from otel_lens.semconv.resource import CGROUP
from otel_lens.timeline.ledger import Budget

_KEPT_TICKS = 120
_MOST_PROCESSES = 256
#: The parts in which a span may be waiting for another process.
_WAITING = ("await", "network", "lock", "other")
_MEASURES = (names.SHARED_COUNT, names.SHARED_TIME, names.SHARED_SIZE)
_NO_WORK = (cpu.WAIT,)


class _Tick(NamedTuple):
    duration_ns: int
    end_ns: int
    #: By container and process, sums by attribute. Times are in nanoseconds.
    work: dict[Hashable, dict[Owner, Counter[str]]]


def _container(owner: Owner) -> Hashable:
    """A container's processes may go by several service names, and so be several workloads."""
    return owner.workload.resource.get(CGROUP)


def _activity(tally: Tally) -> str:
    operation = next((value for key, value in tally.attributes.items() if key.endswith(".operation")), None)
    return f"{tally.event.partition('.')[0]}.{operation}" if operation else tally.event


def _is_time(key: str) -> bool:
    return key.endswith("time")


def _busy_ns(sums: Counter[str]) -> int:
    return sum(amount for key, amount in sums.items() if _is_time(key))


class SharedWork:
    def __init__(self) -> None:
        self._ticks: deque[_Tick] = deque(maxlen=_KEPT_TICKS)
        self._cpu_ns: dict[Owner, int | None] = {}

    def note(self, batch: Batch, cut: int, publishers: Collection[Owner]) -> None:
        """Keeps what the publishers' containers did in this batch, which ended at `cut`."""
        work: dict[Hashable, dict[Owner, Counter[str]]] = {
            _container(owner): defaultdict(Counter) for owner in publishers
        }
        for tally in batch.tallies:
            if (processes := work.get(_container(tally.owner))) is None:
                continue
            owner, totals, activity = tally.owner, tally.totals, _activity(tally)
            if owner not in processes and len(processes) >= _MOST_PROCESSES:
                continue
            amounts = totals.count, totals.busy_ns, totals.size
            sums = processes[owner]
            for key, amount in zip(_MEASURES, amounts, strict=True) if tally.event not in _NO_WORK else ():
                sums[key.replace("<activity>", activity)] += amount
            if owner.pid and len(self._cpu_ns) < _MOST_PROCESSES:
                self._cpu_ns.setdefault(owner, 0 if owner.started > cut - batch.duration_ns else None)
        for owner, before in list(self._cpu_ns.items()):
            if _container(owner) not in work or (now := _cpu_ns(owner)) is None:
                del self._cpu_ns[owner]
                continue
            self._cpu_ns[owner] = now
            if before is not None and now > before:
                work[_container(owner)][owner][names.SHARED_CPU] = now - before
        self._ticks.append(_Tick(batch.duration_ns, batch.end_ns, work))

    def summaries(self, owner: Owner, budgets: list[Budget], tracing: Collection[int]) -> Iterator[Interval]:
        """`tracing` are the processes that make spans of their own, and so work for no other's."""

        @functools.cache
        def summary(first: int, last: int, everyone: bool) -> tuple[bool, Attributes]:
            ticks = list(self._ticks)[first : last + 1]
            return _summed(ticks, _container(owner), () if everyone else tracing)

        ends = [tick.end_ns for tick in self._ticks]
        for budget in budgets:
            start, end, late = budget.start_ns, budget.end_ns, budget.after_the_fact
            busy, attributes = summary(bisect(ends, start), bisect(ends, end), late)
            if late or (busy and not budget.partial and _mostly_waits(budget)):
                yield Interval(names.SHARED_SPAN, owner, start, end, attributes, budget.span)


def _mostly_waits(budget: Budget) -> bool:
    waited = sum(ns for (part, _), ns in budget.causes.items() if part in _WAITING)
    return 2 * waited >= budget.end_ns - budget.start_ns


def _summed(ticks: list[_Tick], container: Hashable, but: Collection[int]) -> tuple[bool, Attributes]:
    """Whether the container's processes were busy for a tenth of these ticks, and a summary's attributes."""
    processes: dict[Owner, Counter[str]] = defaultdict(Counter)
    for tick in ticks:
        for worker, sums in tick.work.get(container, {}).items():
            if worker.pid not in but and sums:
                processes[worker].update(sums)
    total: Counter[str] = sum(processes.values(), Counter())
    busiest = sorted(processes, key=lambda worker: -_busy_ns(processes[worker]))[:5]
    window_ns = sum(tick.duration_ns for tick in ticks)
    return 10 * _busy_ns(total) > window_ns, {
        names.SHARED: True,
        names.SHARED_WINDOW: window_ns / 1e9,
        names.SHARED_PROCESSES: tuple(worker.label for worker in busiest),
        **{key: amount / 1e9 if _is_time(key) else amount for key, amount in total.items()},
    }


def _cpu_ns(owner: Owner) -> int | None:
    try:
        return time.clock_gettime_ns(~(owner.pid or 0) << 3 | 2)  # the id that clock_getcpuclockid makes
    except OSError:
        return None
