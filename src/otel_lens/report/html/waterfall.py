"""Lays out a trace as a waterfall: rows of bars, placed by percentages of the trace's duration."""

from typing import NamedTuple

from otel_lens.model import Interval
from otel_lens.report import catalog
from otel_lens.report.html import axes, budgets
from otel_lens.report.html.labels import SEPARATOR
from otel_lens.report.html.lanes import Lane
from otel_lens.report.html.traces import Trace
from otel_lens.semconv import timeline
from otel_lens.semconv.common import ERROR_TYPE

#: Rows are indented by at most this many levels.
_MOST_DEPTH = 3
#: A time that is at least this share of another is not told apart from it.
_NEARLY = 0.9


class DrawnBar(NamedTuple):
    left: float
    width: float
    #: The share of it in which events were under way, from 0 to 1. It is filled to that height.
    busy: float


class WaterfallRow(NamedTuple):
    name: str
    detail: str
    error: str
    depth: int
    #: The part of a time budget whose colour it takes.
    part: str
    lane: Lane
    bars: list[DrawnBar]
    #: From its first event to the end of its last, or 0 if it was busy throughout.
    extent_ns: int
    #: The sum of its events' durations, or 0 if they hardly overlap.
    summed_ns: float


class Waterfall(NamedTuple):
    trace: Trace
    title: str
    budget: list[budgets.Slice]
    rows: list[WaterfallRow]
    ticks: list[axes.Tick]
    #: How many spans are in lanes that are not shown.
    left_out: int


def waterfall(trace: Trace) -> Waterfall:
    """Returns the trace's waterfall. It is titled after its time budget, or else its first row."""
    lanes = trace.rows()
    main_span = trace.budget or lanes[0][1].first
    budget = budgets.slices({part: main_span.attributes.get(key) for part, key in timeline.TIME.items()})
    rows = [_row(trace, main_span, depth, lane) for depth, lane in lanes]
    left_out = trace.spans - trace.verdicts - sum(row.lane.spans for row in rows)
    title = main_span.owner.label if trace.budget else f"{main_span.name}{SEPARATOR}{main_span.owner.label}"
    return Waterfall(trace, title, budget, rows, axes.elapsed(trace.duration_ns), left_out)


def _row(trace: Trace, main_span: Interval, depth: int, lane: Lane) -> WaterfallRow:
    span, scale = lane.first, 100 / trace.duration_ns
    error = str(span.attributes.get(ERROR_TYPE, ""))
    already_shown = {error, *span.name.split(), main_span.attributes.get(timeline.SUMMARY)}
    words = [word for word in lane.details if word not in already_shown]
    if span.owner.workload.name != main_span.owner.workload.name:
        words.insert(0, span.owner.workload.name)
    extent_ns = lane.bars[-1].end_ns - lane.bars[0].start_ns
    bars = [
        DrawnBar((start - trace.start_ns) * scale, (end - start) * scale, _share(busy, end - start))
        for start, end, busy in lane.bars
    ]
    return WaterfallRow(
        span.name,
        SEPARATOR.join(dict.fromkeys(words)),
        error,
        min(depth, _MOST_DEPTH),
        _colour(span),
        lane,
        bars,
        extent_ns if _share(lane.busy_ns, extent_ns) < 1 else 0,
        lane.summed_ns if _share(lane.busy_ns, lane.summed_ns) < 1 else 0,
    )


def _share(part: float, whole: float) -> float:
    return 1 if part >= whole * _NEARLY else part / whole


def _colour(span: Interval) -> str:
    """Returns the part of a time budget whose colour the span's signal declares for it."""
    colours = catalog.span_colours()
    return colours.get(span.name) or colours.get(span.name.partition(" ")[0], "other")
