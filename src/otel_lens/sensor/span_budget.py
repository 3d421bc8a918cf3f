"""The span budget, shared fairly between workloads."""

from collections import defaultdict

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
        """Returns the spans to send and those to drop. A workload under its equal share loses none."""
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
    """Returns a sort key by which the spans most worth keeping are largest.

    A span with no kind of event summarises others, so only roots are kept before it.
    """
    return interval.root, interval.event is None, ERROR_TYPE in interval.attributes, interval.longest_ns
