"""Which spans a verdict links to."""

import heapq
from collections.abc import Hashable, Iterable, Sequence

from otel_lens.model import Interval, SpanRef, Tally
from otel_lens.semconv.common import COUNT, ERROR_TYPE, PID, SIZE, TID

MOST_LINKS = 3
_MOST_KEPT = 512
_MOST_TALLIES = 16
_NOT_SERIES = frozenset((COUNT, SIZE, PID, TID))


def keep(kept: dict[Hashable, Interval], intervals: Iterable[Interval]) -> None:
    """Keeps the longest span of each workload's series, so that memory does not grow with the span rate."""
    for interval in intervals:
        if interval.event is None:
            continue
        series = (
            pair
            for pair in interval.attributes.items()
            if pair[0] not in _NOT_SERIES and not isinstance(pair[1], float)
        )
        key = (interval.name, interval.owner.workload.instance_id, *series)
        rival = kept.get(key)
        if interval.longest_ns > rival.longest_ns if rival else len(kept) < _MOST_KEPT:
            kept[key] = interval


def choose(intervals: Iterable[Interval], tallies: Sequence[Tally]) -> tuple[SpanRef, ...]:
    """The longest spans among those that the worst of the tallies count."""
    worst = heapq.nlargest(_MOST_TALLIES, tallies, key=lambda tally: tally.totals.longest_ns)
    fitting = (interval for interval in intervals if any(_counts(tally, interval) for tally in worst))
    longest = heapq.nlargest(MOST_LINKS, fitting, key=lambda interval: interval.longest_ns)
    return tuple(interval.ref for interval in longest)


def _counts(tally: Tally, interval: Interval) -> bool:
    return (
        interval.event == tally.event
        and interval.owner.workload == tally.owner.workload
        and interval.attributes.get(ERROR_TYPE) == tally.attributes.get(ERROR_TYPE)
        and all(interval.attributes.get(key, value) == value for key, value in tally.attributes.items())
    )
