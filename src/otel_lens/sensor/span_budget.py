"""The span budget, shared fairly between workloads."""

from collections import defaultdict

from otel_lens.model import Interval, Workload
from otel_lens.semconv.common import ERROR_TYPE

_BURST_S = 10


class SpanBudget:
    def __init__(self, per_second: float) -> None:
        self.rate = per_second
        self._tokens = per_second * _BURST_S

    def allowance(self, at_allowance: int) -> int:
        """What the kernel may give each workload in the next second, when so many want more than they get.
        It only bounds our work: `choose` has the last word."""
        tokens = min(self._tokens + self.rate, self.rate * _BURST_S)
        return min(int(-(-tokens // max(at_allowance, 1))), 2**31)

    def choose(self, intervals: list[Interval], elapsed_s: float) -> tuple[list[Interval], list[Interval]]:
        """Those to send and those to drop. A workload that wants less than its equal share gets it all."""
        self._tokens = min(self._tokens + self.rate * elapsed_s, self.rate * _BURST_S)
        if len(intervals) <= self._tokens:
            self._tokens -= len(intervals)
            return intervals, []
        wanted: dict[Workload, list[Interval]] = defaultdict(list)
        for interval in intervals:
            wanted[interval.owner.workload].append(interval)
        kept, dropped = [], []
        for served, own in enumerate(sorted(wanted.values(), key=len)):
            share = min(len(own), int(self._tokens / (len(wanted) - served)))
            self._tokens -= share
            own.sort(key=_worth, reverse=True)
            kept += own[:share]
            dropped += own[share:]
        return kept, dropped


def _worth(interval: Interval) -> tuple[bool, bool, bool, int]:
    """A span that is no single signal's sums up others, as a time budget does, and goes last."""
    return interval.root, interval.event is None, ERROR_TYPE in interval.attributes, interval.longest_ns
