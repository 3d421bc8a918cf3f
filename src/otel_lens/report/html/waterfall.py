"""A trace as rows of bars. Positions are percentages of its duration."""

from typing import NamedTuple

from otel_lens.model import Interval
from otel_lens.report.html import axes, budgets
from otel_lens.report.html.names import SEPARATOR
from otel_lens.report.html.traces import Lane, Trace, details
from otel_lens.semconv import timeline
from otel_lens.semconv.common import ERROR_TYPE

_DEEPEST = 3
#: By a span's name or its first word: the part of a time budget whose colour it takes.
_PARTS = {
    "block": "disk",
    "file": "disk",
    "tcp": "network",
    "dns": "network",
    "mpi": "network",
    "cpu": "runqueue",
    "lock": "lock",
    "memory": "memory",
    "cuda memcpy": "gpu_copy",
    "cuda": "gpu_sync",
    "nccl": "gpu_sync",
}


class Row(NamedTuple):
    name: str
    detail: str
    error: str
    depth: int
    part: str
    lane: Lane
    #: Each one's left edge and width.
    bars: list[tuple[float, float]]


class Waterfall(NamedTuple):
    trace: Trace
    title: str
    budget: list[budgets.Slice]
    rows: list[Row]
    ticks: list[axes.Tick]
    #: Spans in lanes that were too light to show.
    left_out: int


def waterfall(trace: Trace) -> Waterfall:
    lanes = trace.rows()
    chief = trace.budget or (lanes[0][1] if lanes else next(iter(trace.lanes.values()))).first
    budget = budgets.slices({part: chief.attributes.get(key) for part, key in timeline.TIME.items()})
    rows = [_row(trace, chief, depth, lane) for depth, lane in lanes]
    left_out = trace.spans - trace.verdicts - sum(row.lane.spans for row in rows)
    title = chief.owner.label if trace.budget else f"{chief.name}{SEPARATOR}{chief.owner.label}"
    return Waterfall(trace, title, budget, rows, axes.elapsed(trace.duration_ns), left_out)


def _row(trace: Trace, chief: Interval, depth: int, lane: Lane) -> Row:
    span, scale = lane.first, 100 / trace.duration_ns
    error = str(span.attributes.get(ERROR_TYPE, ""))
    said = {error, *span.name.split(), chief.attributes.get(timeline.SUMMARY)}
    words = [word for word in details(span) if word not in said]
    if span.owner.workload.name != chief.owner.workload.name:
        words.insert(0, span.owner.workload.name)
    return Row(
        span.name,
        SEPARATOR.join(dict.fromkeys(words)),
        error,
        min(depth, _DEEPEST),
        _PARTS.get(span.name) or _PARTS.get(span.name.partition(" ")[0], "other"),
        lane,
        [((start - trace.start_ns) * scale, (end - start) * scale) for start, end in lane.bars],
    )
