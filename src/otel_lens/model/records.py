"""The records that a report is made from, whether they come from a running agent or a recording."""

from dataclasses import dataclass
from typing import NamedTuple

from otel_lens.model.observations import Attributes, Interval
from otel_lens.model.owner import SpanRef, Workload
from otel_lens.model.totals import Totals
from otel_lens.model.verdict import Verdict
from otel_lens.semconv import Metric


class Exemplar(NamedTuple):
    """A span that is an example of the events in a histogram's point."""

    duration_ns: int
    time_ns: int
    span: SpanRef


@dataclass(slots=True)
class Point:
    """A metric's data point: a counter's or histogram's increase since `start_ns`, or else a level."""

    metric: Metric
    workload: Workload
    attributes: Attributes
    start_ns: int
    time_ns: int
    #: `Totals` for a histogram, without size or queue time.
    value: int | float | Totals
    exemplars: tuple[Exemplar, ...] = ()


Record = Verdict | Interval | Point
