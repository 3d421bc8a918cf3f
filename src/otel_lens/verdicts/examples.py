"""Chooses the example spans that a verdict links to."""

import heapq
from collections.abc import Hashable, Iterable, Sequence

from otel_lens.model import Interval, SpanRef, Tally
from otel_lens.semconv.common import COUNT, ERROR_TYPE, PID, SIZE, TID

MOST_LINKS = 3
_MOST_KEPT = 512
_MOST_TALLIES = 16
#: Attributes that vary from span to span, and so do not identify a series.
_NOT_SERIES = frozenset((COUNT, SIZE, PID, TID))


def keep(kept: dict[Hashable, Interval], intervals: Iterable[Interval]) -> None:
    """Keeps each series' longest span in `kept`, so that memory does not grow with the span rate."""
    for interval in intervals:
        if interval.event is None:
            continue
        series = (
            pair
            for pair in interval.attributes.items()
            if pair[0] not in _NOT_SERIES and not isinstance(pair[1], float)
        )
        key = (interval.name, interval.owner.workload.instance_id, *series)
        longest = kept.get(key)
        if interval.longest_ns > longest.longest_ns if longest else len(kept) < _MOST_KEPT:
            kept[key] = interval


def choose(intervals: Iterable[Interval], tallies: Sequence[Tally]) -> tuple[SpanRef, ...]:
    """Returns the longest spans among those whose events are counted in the slowest tallies."""
    worst = heapq.nlargest(_MOST_TALLIES, tallies, key=lambda tally: tally.totals.longest_ns)
    fitting = (interval for interval in intervals if any(_is_counted_in(tally, interval) for tally in worst))
    longest = heapq.nlargest(MOST_LINKS, fitting, key=lambda interval: interval.longest_ns)
    return tuple(interval.ref for interval in longest)


def _is_counted_in(tally: Tally, interval: Interval) -> bool:
    return (
        interval.event == tally.event
        and interval.owner.workload == tally.owner.workload
        and interval.attributes.get(ERROR_TYPE) == tally.attributes.get(ERROR_TYPE)
        and all(interval.attributes.get(key, value) == value for key, value in tally.attributes.items())
    )
