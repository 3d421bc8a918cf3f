"""The slowest traces, in bounded memory. A trace's spans that are alike share one lane of its waterfall."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from otel_lens.model import Attributes, Interval, Verdict
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE
from otel_lens.semconv.cpu import HOLDER
from otel_lens.semconv.timeline import BUDGET_SPAN

#: Traces with a time budget, which are the application's, and those without. They are ranked apart,
#: as the trace of a `run` lasts longer than any request in it.
KEPT_TRACES = {True: 8, False: 3}
#: Of one trace, and of one lane. Twice as many are held before they are cut back.
SHOWN_LANES = 24
_BARS = 32
#: When more spans than this wait, the trace that has been quiet for longest is ranked.
_WAITING_SPANS = 8000
#: The most that one trace counts towards that, so that a huge one does not push the others out.
_WEIGHT = 500


def details(span: Interval) -> list[str]:
    """What tells its lane from others of its name. Every process on the host may hold a CPU for a moment."""
    return [value for key, value in span.attributes.items() if type(value) is str and key != HOLDER]


@dataclass(slots=True)
class Lane:
    first: Interval
    spans: int = 0
    #: A span may stand for several events, with pauses between them.
    events: int = 0
    busy_ns: float = 0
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
        """Closes gaps so narrow that no more than `_BARS` can be left."""
        (first, *rest), last_ns = sorted(self.bars), max(self.bars)[0]
        narrow, self.bars = (last_ns - first[0]) / _BARS, [first]
        for start, end in rest:
            if start - self.bars[-1][1] > narrow:
                self.bars.append((start, end))
            elif end > self.bars[-1][1]:
                self.bars[-1] = self.bars[-1][0], end

    def weight(self) -> tuple[bool, float]:
        return ERROR_TYPE in self.first.attributes, self.busy_ns


@dataclass(slots=True)
class Trace:
    id: bytes
    start_ns: int = 2**64
    end_ns: int = 0
    #: Verdicts are among its spans, but have no lane.
    spans: int = 0
    verdicts: int = 0
    lanes: dict[Hashable, Lane] = field(default_factory=dict)
    #: Spans not yet in a lane. Most traces are small and quick, and are let go before they need any.
    loose: list[Interval] = field(default_factory=list)
    #: Its longest time budget, and the worst verdict on one.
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
        self.loose.append(span)
        if len(self.loose) >= _BARS:
            self._fill_lanes()

    def _fill_lanes(self) -> None:
        for span in self.loose:
            key = span.name, span.owner.workload.name, *details(span)
            if not (lane := self.lanes.get(key)):
                if len(self.lanes) >= 2 * SHOWN_LANES:
                    self.lanes = self._heaviest()
                lane = self.lanes[key] = Lane(span)
            lane.add(span.start_ns, max(span.end_ns, span.start_ns), span.attributes)
        self.loose.clear()

    def rows(self) -> list[tuple[int, Lane]]:
        """The heaviest lanes with their depths, each followed by its children, in the order of time."""
        self._fill_lanes()
        lanes = sorted(self._heaviest().values(), key=lambda lane: (min(lane.bars)[0], -lane.busy_ns))
        ids, children = {lane.first.span_id for lane in lanes}, defaultdict(list)
        for lane in lanes:
            parent = lane.first.parent and lane.first.parent.span_id
            children[parent if parent in ids else None].append(lane)

        def beneath(parent: bytes | None, depth: int) -> Iterator[tuple[int, Lane]]:
            for lane in children.pop(parent, ()):
                yield depth, lane
                yield from beneath(lane.first.span_id, depth + 1)

        return list(beneath(None, 0))

    def _heaviest(self) -> dict[Hashable, Lane]:
        return dict(sorted(self.lanes.items(), key=lambda item: item[1].weight())[-SHOWN_LANES:])


class Traces:
    def __init__(self) -> None:
        #: Those that may yet grow, the longest unseen first.
        self._waiting: OrderedDict[bytes, Trace] = OrderedDict()
        self._waiting_spans = 0
        self._kept: dict[bytes, Trace] = {}
        #: In each class, the longest trace that has been let go.
        self._beaten_ns = {True: 0, False: 0}

    def add(self, span: Interval) -> None:
        self._trace(span.parent.trace_id if span.parent else span.own_trace_id).add(span)

    def judge(self, verdict: Verdict) -> None:
        if verdict.parent:
            trace = self._trace(verdict.parent.trace_id)
            trace.spans += 1
            trace.verdicts += 1
            if not trace.verdict or SEVERITY[verdict.level] > SEVERITY[trace.verdict.level]:
                trace.verdict = verdict

    def slowest(self) -> list[Trace]:
        """The application's first."""
        while self._waiting:
            self._rank_oldest()
        return sorted(self._kept.values(), key=lambda trace: (not trace.budget, -trace.duration_ns))

    def _trace(self, trace_id: bytes) -> Trace:
        """The caller adds one to its spans."""
        if trace := self._waiting.get(trace_id):
            self._waiting.move_to_end(trace_id)
        elif trace := self._kept.get(trace_id):
            return trace
        else:
            trace = self._waiting[trace_id] = Trace(trace_id)
        self._waiting_spans += trace.spans < _WEIGHT
        while self._waiting_spans > _WAITING_SPANS:
            self._rank_oldest()
        return trace

    def _rank_oldest(self) -> None:
        _, trace = self._waiting.popitem(last=False)
        self._waiting_spans -= min(trace.spans, _WEIGHT)
        budgeted = trace.budget is not None
        if trace.spans > trace.verdicts and trace.duration_ns > self._beaten_ns[budgeted]:
            self._kept[trace.id] = trace
            rivals = [one for one in self._kept.values() if (one.budget is not None) == budgeted]
            rivals.sort(key=lambda one: -one.duration_ns)
            for beaten in rivals[KEPT_TRACES[budgeted] :]:
                self._beaten_ns[budgeted] = max(self._beaten_ns[budgeted], beaten.duration_ns)
                del self._kept[beaten.id]
