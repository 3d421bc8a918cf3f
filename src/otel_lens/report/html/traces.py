"""Keeps the slowest traces for the page's waterfalls, in bounded memory."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from otel_lens.model import Attributes, Interval, Verdict
from otel_lens.model.verdict import SEVERITY
from otel_lens.report import catalog
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE
from otel_lens.semconv.timeline import BUDGET_SPAN

#: How many traces are shown with a time budget (the application's) and without one. The two classes are
#: ranked separately, because the trace of a `run` lasts longer than any request in it.
KEPT_TRACES = {True: 8, False: 3}
#: The limits on a trace's lanes and a lane's bars. Twice as many may build up before they are cut back.
SHOWN_LANES = 24
_BARS = 32
#: When unranked traces hold more spans than this, the least recently updated one is ranked.
_WAITING_SPANS = 8000
#: One trace counts for at most this many of those spans, so that a huge one does not push the others out.
_MAX_COUNTED_SPANS = 500


def details(span: Interval) -> list[str]:
    """Returns the span's text attribute values, which separate its lane from others of the same name."""
    noisy = catalog.noisy_span_attributes()
    return [value for key, value in span.attributes.items() if type(value) is str and key not in noisy]


@dataclass(slots=True)
class Lane:
    """The spans of a trace that have the same name, workload and details. They share a waterfall row."""

    first: Interval
    spans: int = 0
    #: A span may stand for several events with pauses between them, so these are summed separately.
    events: int = 0
    busy_ns: float = 0
    #: The start and end of each bar to draw.
    bars: list[tuple[int, int]] = field(default_factory=list)

    def add(self, start_ns: int, end_ns: int, attributes: Attributes) -> None:
        events, busy = attributes.get(COUNT), attributes.get(BUSY_TIME)
        self.spans += 1
        self.events += events if type(events) is int else 1
        self.busy_ns += busy * 1e9 if type(busy) is float and 0 <= busy < 1e20 else end_ns - start_ns
        self.bars.append((start_ns, end_ns))
        if len(self.bars) >= 2 * _BARS:
            self._join_closest()

    def _join_closest(self) -> None:
        """Joins bars across narrow gaps, so that about `_BARS` are left at most."""
        (first, *rest), last_ns = sorted(self.bars), max(self.bars)[0]
        narrow, self.bars = (last_ns - first[0]) / _BARS, [first]
        for start, end in rest:
            if start - self.bars[-1][1] > narrow:
                self.bars.append((start, end))
            elif end > self.bars[-1][1]:
                self.bars[-1] = self.bars[-1][0], end

    def weight(self) -> tuple[bool, float]:
        """Returns the key that decides which lanes are kept: failed ones first, then the longest busy."""
        return ERROR_TYPE in self.first.attributes, self.busy_ns


@dataclass(slots=True)
class Trace:
    """What is kept of one trace: its period, its lanes, and its time budget if it has one."""

    id: bytes
    start_ns: int = 2**64
    end_ns: int = 0
    #: `spans` includes the `verdicts`, which are spans too but get no lane.
    spans: int = 0
    verdicts: int = 0
    lanes: dict[Hashable, Lane] = field(default_factory=dict)
    #: Spans not yet put in lanes. Most traces are small and quick, and are dropped before they need any.
    unplaced: list[Interval] = field(default_factory=list)
    #: Its longest `time budget` span, and the worst verdict on any of its spans.
    budget: Interval | None = None
    verdict: Verdict | None = None

    @property
    def duration_ns(self) -> int:
        return max(self.end_ns - self.start_ns, 1)

    def add(self, span: Interval) -> None:
        start, end = span.start_ns, max(span.end_ns, span.start_ns)
        self.spans += 1
        if start < self.start_ns:
            self.start_ns = start
        if end > self.end_ns:
            self.end_ns = end
        if span.name == BUDGET_SPAN and (
            not self.budget or end - start > self.budget.end_ns - self.budget.start_ns
        ):
            self.budget = span
        self.unplaced.append(span)
        if len(self.unplaced) >= _BARS:
            self._fill_lanes()

    def _fill_lanes(self) -> None:
        for span in self.unplaced:
            key = span.name, span.owner.workload.name, *details(span)
            if not (lane := self.lanes.get(key)):
                if len(self.lanes) >= 2 * SHOWN_LANES:
                    self.lanes = self._top_lanes()
                lane = self.lanes[key] = Lane(span)
            lane.add(span.start_ns, max(span.end_ns, span.start_ns), span.attributes)
        self.unplaced.clear()

    def rows(self) -> list[tuple[int, Lane]]:
        """Returns the lanes to show with their depths, in order of time, each followed by its children."""
        self._fill_lanes()
        lanes = sorted(self._top_lanes().values(), key=lambda lane: (min(lane.bars)[0], -lane.busy_ns))
        ids, children = {lane.first.span_id for lane in lanes}, defaultdict(list)
        for lane in lanes:
            parent = lane.first.parent and lane.first.parent.span_id
            children[parent if parent in ids else None].append(lane)

        def beneath(parent: bytes | None, depth: int) -> Iterator[tuple[int, Lane]]:
            for lane in children.pop(parent, ()):
                yield depth, lane
                yield from beneath(lane.first.span_id, depth + 1)

        return list(beneath(None, 0))

    def _top_lanes(self) -> dict[Hashable, Lane]:
        return dict(sorted(self.lanes.items(), key=lambda item: item[1].weight())[-SHOWN_LANES:])


class SlowestTraces:
    """Collects spans by trace, and keeps the longest traces."""

    def __init__(self) -> None:
        #: Traces that are not ranked yet, as more spans may come. The least recently updated is first.
        self._waiting: OrderedDict[bytes, Trace] = OrderedDict()
        self._waiting_spans = 0
        self._kept: dict[bytes, Trace] = {}
        #: The duration of the longest trace that was pushed out, with a time budget and without one.
        self._evicted_ns = {True: 0, False: 0}

    def add(self, span: Interval) -> None:
        self._trace_for_span(span.parent.trace_id if span.parent else span.own_trace_id).add(span)

    def add_verdict(self, verdict: Verdict) -> None:
        """Attaches a verdict on a span to that span's trace, which shows only its worst."""
        if verdict.parent:
            trace = self._trace_for_span(verdict.parent.trace_id)
            trace.spans += 1
            trace.verdicts += 1
            if not trace.verdict or SEVERITY[verdict.level] > SEVERITY[trace.verdict.level]:
                trace.verdict = verdict

    def slowest(self) -> list[Trace]:
        """Returns the kept traces: those with a time budget first, and each class longest first."""
        while self._waiting:
            self._rank_oldest()
        return sorted(self._kept.values(), key=lambda trace: (not trace.budget, -trace.duration_ns))

    def _trace_for_span(self, trace_id: bytes) -> Trace:
        """Returns the trace with this id, creating it if need be. The caller must add one to its `spans`."""
        if trace := self._waiting.get(trace_id):
            self._waiting.move_to_end(trace_id)
        elif trace := self._kept.get(trace_id):
            return trace
        else:
            trace = self._waiting[trace_id] = Trace(trace_id)
        self._waiting_spans += trace.spans < _MAX_COUNTED_SPANS
        while self._waiting_spans > _WAITING_SPANS:
            self._rank_oldest()
        return trace

    def _rank_oldest(self) -> None:
        """Takes the least recently updated trace off the waiting list, and keeps it if it is long enough."""
        _, trace = self._waiting.popitem(last=False)
        self._waiting_spans -= min(trace.spans, _MAX_COUNTED_SPANS)
        budgeted = trace.budget is not None
        if trace.spans > trace.verdicts and trace.duration_ns > self._evicted_ns[budgeted]:
            self._kept[trace.id] = trace
            same_class = [one for one in self._kept.values() if (one.budget is not None) == budgeted]
            same_class.sort(key=lambda one: -one.duration_ns)
            for evicted in same_class[KEPT_TRACES[budgeted] :]:
                self._evicted_ns[budgeted] = max(self._evicted_ns[budgeted], evicted.duration_ns)
                del self._kept[evicted.id]
