"""Keeps the slowest traces for the page's waterfalls, in bounded memory."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_lens.model import Interval, Verdict
from otel_lens.model.verdict import SEVERITY
from otel_lens.report.html.lanes import Lane, Lanes
from otel_lens.report.span_costs import cost_s
from otel_lens.semconv.timeline import BUDGET_SPAN

#: How many traces are shown with a time budget (the application's) and without one. The two classes are
#: ranked separately, because the trace of a `run` lasts longer than any request in it.
KEPT_TRACES = {True: 8, False: 3}
#: A trace's spans are put in lanes once it has this many.
_UNPLACED = 32
#: When unranked traces hold more spans than this, the least recently updated one is ranked.
_WAITING_SPANS = 8000
#: One trace counts for at most this many of those spans, so that a huge one does not push the others out.
_MOST_COUNTED_SPANS = 500


@dataclass(slots=True)
class Trace:
    """What is kept of one trace: its period, its lanes, and its time budget if it has one."""

    id: bytes
    start_ns: int = 2**64
    end_ns: int = 0
    #: `spans` includes the `verdicts`, which are spans too but get no lane.
    spans: int = 0
    verdicts: int = 0
    lanes: Lanes = field(default_factory=Lanes)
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
        if len(self.unplaced) >= _UNPLACED:
            self._fill_lanes()

    def _fill_lanes(self) -> None:
        for span in self.unplaced:
            self.lanes.add(span)
        self.unplaced.clear()

    def rows(self) -> list[tuple[int, Lane]]:
        """Returns the lanes to show with their depths, in order of time, each followed by its children."""
        self._fill_lanes()
        lanes = sorted(self.lanes.costliest(self.duration_ns), key=lambda one: (one.bars[0][0], -one.busy_ns))
        number_of = {span_id: number for number, lane in enumerate(lanes) for span_id in lane.ids}
        children = defaultdict(list)
        for number, lane in enumerate(lanes):
            children[number_of.get(lane.first.parent.span_id) if lane.first.parent else None].append(number)
        waiting = set(range(len(lanes)))

        def beneath(numbers: list[int], depth: int) -> Iterator[tuple[int, Lane]]:
            for number in numbers:
                if number in waiting:
                    waiting.remove(number)
                    yield depth, lanes[number]
                    yield from beneath(children[number], depth + 1)

        # A lane may hold the parent of its own first span. It is then reached from no root.
        return list(beneath([*children[None], *range(len(lanes))], 0))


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
        """Attaches a verdict on a span to that span's trace, which shows the costliest of its worst."""
        if verdict.parent:
            trace = self._trace_for_span(verdict.parent.trace_id)
            trace.spans += 1
            trace.verdicts += 1
            trace.verdict = max(
                trace.verdict or verdict, verdict, key=lambda one: (SEVERITY[one.level], cost_s(one))
            )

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
        self._waiting_spans += trace.spans < _MOST_COUNTED_SPANS
        while self._waiting_spans > _WAITING_SPANS:
            self._rank_oldest()
        return trace

    def _rank_oldest(self) -> None:
        """Takes the least recently updated trace off the waiting list, and keeps it if it is long enough."""
        _, trace = self._waiting.popitem(last=False)
        self._waiting_spans -= min(trace.spans, _MOST_COUNTED_SPANS)
        budgeted = trace.budget is not None
        if trace.spans > trace.verdicts and trace.duration_ns > self._evicted_ns[budgeted]:
            self._kept[trace.id] = trace
            same_class = [one for one in self._kept.values() if (one.budget is not None) == budgeted]
            same_class.sort(key=lambda one: -one.duration_ns)
            for evicted in same_class[KEPT_TRACES[budgeted] :]:
                self._evicted_ns[budgeted] = max(self._evicted_ns[budgeted], evicted.duration_ns)
                del self._kept[evicted.id]
