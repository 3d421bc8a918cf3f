"""The span budget, shared fairly between cgroups, and within each between its workloads."""

from collections import defaultdict
from collections.abc import Iterator

from otel_lens.model import Interval, Workload
from otel_lens.semconv.common import ERROR_TYPE

_BURST_S = 10


class SpanBudget:
    """A token bucket that limits the spans sent each second, and allows a burst of ten seconds' worth."""

    def __init__(self, per_second: float) -> None:
        self.rate = per_second
        self._tokens = per_second * _BURST_S

    def allowance(self, at_allowance: int) -> int:
        """Returns how many spans the kernel may keep for each workload in the next second.

        `at_allowance` is the number of workloads that used all of theirs in the last. This only bounds the
        agent's work: `choose` decides what is sent.
        """
        tokens = min(self._tokens + self.rate, self.rate * _BURST_S)
        return min(int(-(-tokens // max(at_allowance, 1))), 2**31)

    def choose(self, intervals: list[Interval], elapsed_s: float) -> tuple[list[Interval], list[Interval]]:
        """Returns the spans to send and those to drop. A cgroup under its equal share loses none."""
        self._tokens = min(self._tokens + self.rate * elapsed_s, self.rate * _BURST_S)
        if len(intervals) <= self._tokens:
            self._tokens -= len(intervals)
            return intervals, []
        wanted: dict[str, dict[Workload, list[Interval]]] = defaultdict(lambda: defaultdict(list))
        for interval in intervals:
            wanted[interval.owner.workload.tenant][interval.owner.workload].append(interval)
        kept, dropped = [], []
        tenants = [list(workloads.values()) for workloads in wanted.values()]
        for tenant, room in _shares([sum(map(len, workloads)) for workloads in tenants], int(self._tokens)):
            for workload, share in _shares(list(map(len, tenants[tenant])), room):
                own = sorted(tenants[tenant][workload], key=_worth, reverse=True)
                kept += own[:share]
                dropped += own[share:]
        self._tokens -= len(kept)
        return kept, dropped


def _shares(wishes: list[int], room: int) -> Iterator[tuple[int, int]]:
    """Yields each wish's index and its equal share of the room. What a small wish leaves goes to the rest."""
    for served, index in enumerate(sorted(range(len(wishes)), key=wishes.__getitem__)):
        share = min(wishes[index], room // (len(wishes) - served))
        room -= share
        yield index, share


def _worth(interval: Interval) -> tuple[bool, bool, bool, int]:
    """Returns a sort key by which the spans most worth keeping are largest.

    A span with no kind of event summarises others, so only roots are kept before it.
    """
    return interval.root, interval.event is None, ERROR_TYPE in interval.attributes, interval.longest_ns
