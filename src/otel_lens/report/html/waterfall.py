"""Lays out a trace as a waterfall: rows of bars, placed by percentages of the trace's duration."""

from typing import NamedTuple

from otel_lens.model import Interval
from otel_lens.report import catalog
from otel_lens.report.html import axes, budgets
from otel_lens.report.html.labels import SEPARATOR
from otel_lens.report.html.traces import Lane, Trace, details
from otel_lens.semconv import timeline
from otel_lens.semconv.common import ERROR_TYPE

#: Rows are indented by at most this many levels.
_MAX_DEPTH = 3


class WaterfallRow(NamedTuple):
    name: str
    detail: str
    error: str
    depth: int
    #: The part of a time budget whose colour it takes.
    part: str
    lane: Lane
    #: The left edge and width of each bar.
    bars: list[tuple[float, float]]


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
    main_span = trace.budget or (lanes[0][1] if lanes else next(iter(trace.lanes.values()))).first
    budget = budgets.slices({part: main_span.attributes.get(key) for part, key in timeline.TIME.items()})
    rows = [_row(trace, main_span, depth, lane) for depth, lane in lanes]
    left_out = trace.spans - trace.verdicts - sum(row.lane.spans for row in rows)
    title = main_span.owner.label if trace.budget else f"{main_span.name}{SEPARATOR}{main_span.owner.label}"
    return Waterfall(trace, title, budget, rows, axes.elapsed(trace.duration_ns), left_out)


def _row(trace: Trace, main_span: Interval, depth: int, lane: Lane) -> WaterfallRow:
    span, scale = lane.first, 100 / trace.duration_ns
    error = str(span.attributes.get(ERROR_TYPE, ""))
    already_shown = {error, *span.name.split(), main_span.attributes.get(timeline.SUMMARY)}
    words = [word for word in details(span) if word not in already_shown]
    if span.owner.workload.name != main_span.owner.workload.name:
        words.insert(0, span.owner.workload.name)
    return WaterfallRow(
        span.name,
        SEPARATOR.join(dict.fromkeys(words)),
        error,
        min(depth, _MAX_DEPTH),
        _colour(span),
        lane,
        [((start - trace.start_ns) * scale, (end - start) * scale) for start, end in lane.bars],
    )


def _colour(span: Interval) -> str:
    """Returns the part of a time budget whose colour the span's signal declares for it."""
    colours = catalog.span_colours()
    return colours.get(span.name) or colours.get(span.name.partition(" ")[0], "other")
