"""Sums over events."""

import operator
from dataclasses import dataclass, field

from otel_lens.semconv.common import BOUNDS_NS


@dataclass(slots=True)
class Totals:
    """The count, bytes, time and latency histogram of a set of events."""

    count: int = 0
    size: int = 0
    busy_ns: int = 0
    #: Time spent waiting before the events began.
    queue_ns: int = 0
    longest_ns: int = 0
    #: Events by duration; bucket i ends at BOUNDS_NS[i], and the last has no end.
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_NS) + 1))

    def add(self, other: "Totals") -> None:
        self.count += other.count
        self.size += other.size
        self.busy_ns += other.busy_ns
        self.queue_ns += other.queue_ns
        self.longest_ns = max(self.longest_ns, other.longest_ns)
        self.buckets = list(map(operator.add, self.buckets, other.buckets))

    def percentile(self, percent: float) -> float:
        """Returns a percentile in nanoseconds, interpolated in its bucket and never above the longest."""
        rank = sum(self.buckets) * percent / 100
        edges = zip((0, *BOUNDS_NS), (*BOUNDS_NS, self.longest_ns), self.buckets, strict=True)
        for low, high, events in edges:
            if events and rank <= events:
                return low + (max(low, min(high, self.longest_ns)) - low) * rank / events
            rank -= events
        return 0.0
