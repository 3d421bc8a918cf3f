"""A trace as rows of bars. Positions are percentages of its duration."""

from typing import NamedTuple

from otel_lens.model import Interval
from otel_lens.report.html import axes, budgets
from otel_lens.report.html.names import SEPARATOR
from otel_lens.report.html.traces import Lane, Trace
from otel_lens.semconv import time_budget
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
    #: The span that it is known by.
    chief: Interval
    budget: list[budgets.Slice]
    rows: list[Row]
    ticks: list[axes.Tick]
    #: Spans in lanes that were too light to show.
    left_out: int


def waterfall(trace: Trace) -> Waterfall:
    lanes = trace.rows()
    chief = trace.budget or (lanes[0][1] if lanes else next(iter(trace.lanes.values()))).first
    budget = budgets.slices({part: chief.attributes.get(key) for part, key in time_budget.TIME.items()})
    rows = [_row(trace, chief, depth, lane) for depth, lane in lanes]
    left_out = trace.spans - trace.verdicts - sum(row.lane.spans for row in rows)
    return Waterfall(trace, chief, budget, rows, axes.elapsed(trace.duration_ns), left_out)


def _row(trace: Trace, chief: Interval, depth: int, lane: Lane) -> Row:
    span, scale = lane.first, 100 / trace.duration_ns
    words = [value for key, value in span.attributes.items() if isinstance(value, str) and key != ERROR_TYPE]
    if span.owner.workload.name != chief.owner.workload.name:
        words.insert(0, span.owner.workload.name)
    return Row(
        span.name,
        SEPARATOR.join(dict.fromkeys(words)),
        str(span.attributes.get(ERROR_TYPE, "")),
        min(depth, _DEEPEST),
        _PARTS.get(span.name) or _PARTS.get(span.name.partition(" ")[0], "other"),
        lane,
        [((start - trace.start_ns) * scale, (end - start) * scale) for start, end in lane.bars],
    )
