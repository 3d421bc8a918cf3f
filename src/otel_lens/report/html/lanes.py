"""Gathers the spans of one trace into lanes, which become the rows of its waterfall."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_lens.model import Interval
from otel_lens.report import catalog
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE

SHOWN_LANES = 24
#: Bars are joined where a lane has more than this, into about half as many. Four times as many may build up.
_BARS = 64
#: Lanes of one family that each take less than this share of the trace are merged, if there are over `_FEW`.
_MINOR_SHARE, _FEW = 0.01, 3

#: A lane's family and details. The details are None in the lane for the rest of a family.
_Key = tuple[Hashable, tuple[str, ...] | None]


class Bar(NamedTuple):
    """A period, and for how much of it events were under way."""

    start_ns: int
    end_ns: int
    busy_ns: float


def _joined(bars: Iterable[Bar], within_ns: float) -> list[Bar]:
    """Joins the bars that overlap, and those that fit within `within_ns`. No instant is counted twice."""
    result: list[Bar] = []
    for bar in sorted(bars):
        if not result or (bar.start_ns >= result[-1].end_ns and bar.end_ns - result[-1].start_ns > within_ns):
            result.append(bar)
            continue
        start, end, busy = result[-1]
        before_ns = min(busy, bar.start_ns - start)
        end = max(end, bar.end_ns)
        result[-1] = Bar(start, end, min(busy + bar.busy_ns, before_ns + (end - bar.start_ns)))
    return result


@dataclass(slots=True)
class Lane:
    """Spans of one family, which is a name, a workload and an error. They share a waterfall row."""

    first: Interval
    #: The details that all its spans have, and whether they differ in others.
    details: tuple[str, ...]
    mixed: bool = False
    spans: int = 0
    events: int = 0
    #: The sum of its events' durations, however they overlap. Spans that only cover a period add nothing.
    summed_ns: float = 0
    #: The ids of its first spans, by which other lanes are found to be inside it.
    ids: list[bytes] = field(default_factory=list)
    _bars: list[Bar] = field(default_factory=list)

    @property
    def family(self) -> Hashable:
        return _family(self.first)

    @property
    def bars(self) -> list[Bar]:
        """Its bars in order of time. None overlaps another."""
        self._tidy()
        return self._bars

    @property
    def busy_ns(self) -> float:
        """For how long any of its events was under way."""
        return sum(bar.busy_ns for bar in self.bars)

    def add(self, span: Interval) -> None:
        events, busy = span.attributes.get(COUNT), span.attributes.get(BUSY_TIME)
        busy_ns: float = max(span.end_ns - span.start_ns, 0)
        end_ns = max(span.end_ns, span.start_ns)
        if type(busy) is float and 0 <= busy < 1e20:
            self.summed_ns += busy * 1e9
            busy_ns = min(busy * 1e9, busy_ns)
        self.spans += 1
        self.events += events if type(events) is int else 1
        if len(self.ids) < _BARS:
            self.ids.append(span.span_id)
        self._bars.append(Bar(span.start_ns, end_ns, busy_ns))
        if len(self._bars) >= 4 * _BARS:
            self._tidy()

    def absorb(self, other: "Lane") -> None:
        shared = tuple(word for word in self.details if word in other.details)
        self.mixed |= other.mixed or self.details != other.details
        self.details = shared
        self.spans += other.spans
        self.events += other.events
        self.summed_ns += other.summed_ns
        self.ids += other.ids[: _BARS - len(self.ids)]
        self._bars += other._bars

    def _tidy(self) -> None:
        bars = _joined(self._bars, 0)
        if len(bars) > _BARS:
            bars = _joined(bars, (bars[-1].end_ns - bars[0].start_ns) / (_BARS / 2))
        self._bars = bars


def _family(span: Interval) -> Hashable:
    return span.name, span.owner.workload.name, span.attributes.get(ERROR_TYPE)


def _details(span: Interval) -> tuple[str, ...]:
    """Returns the texts that separate a span's lane from others of its family."""
    if describe := catalog.span_details().get(span.name):
        return (describe(span.attributes),)
    noisy = catalog.noisy_span_attributes()
    return tuple(value for key, value in span.attributes.items() if type(value) is str and key not in noisy)


class Lanes:
    """Keeps a lane for each of the costliest sets of details, and one for the rest of each family."""

    def __init__(self) -> None:
        self._lanes: dict[_Key, Lane] = {}

    def add(self, span: Interval) -> None:
        key = _family(span), (details := _details(span))
        if not (lane := self._lanes.get(key)):
            if len(self._lanes) >= 4 * SHOWN_LANES:
                self._merge(self._by_cost()[SHOWN_LANES:])
                self._lanes = {key: self._lanes[key] for key in self._by_cost()[: 3 * SHOWN_LANES]}
            lane = self._lanes[key] = Lane(span, details)
        lane.add(span)

    def costliest(self, trace_ns: int) -> list[Lane]:
        """Returns the lanes to show. Many small ones of a family are merged, and compete as one."""
        minor = defaultdict(list)
        for key, lane in self._lanes.items():
            if lane.busy_ns < trace_ns * _MINOR_SHARE:
                minor[lane.family].append(key)
        for family, keys in minor.items():
            if len(keys) > _FEW or (family, None) in self._lanes:
                self._merge(keys)
        while cheap := [key for key in self._by_cost()[SHOWN_LANES:] if key[1] is not None]:
            self._merge(cheap)
        return [self._lanes[key] for key in self._by_cost()[:SHOWN_LANES]]

    def _by_cost(self) -> list[_Key]:
        return sorted(self._lanes, key=lambda key: -self._lanes[key].busy_ns)

    def _merge(self, keys: Iterable[_Key]) -> None:
        """Moves each of those lanes into the one for the rest of its family."""
        for family, details in keys:
            if details is not None:
                lane = self._lanes.pop((family, details))
                if (rest := self._lanes.setdefault((family, None), lane)) is not lane:
                    rest.absorb(lane)
