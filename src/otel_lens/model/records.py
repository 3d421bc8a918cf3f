"""What a report is made of, whether it comes from a running agent or from a recording."""

from dataclasses import dataclass
from typing import NamedTuple

from otel_lens.model.observations import Attributes, Interval
from otel_lens.model.owner import SpanRef, Workload
from otel_lens.model.totals import Totals
from otel_lens.model.verdict import Verdict
from otel_lens.semconv import Metric


class Exemplar(NamedTuple):
    duration_ns: int
    time_ns: int
    span: SpanRef


@dataclass(slots=True)
class Point:
    """What a counter or histogram gained from `start_ns` to `time_ns`, or another instrument's level."""

    metric: Metric
    workload: Workload
    attributes: Attributes
    start_ns: int
    time_ns: int
    #: `Totals` for a histogram, without size or queue time.
    value: int | float | Totals
    exemplars: tuple[Exemplar, ...] = ()


Record = Verdict | Interval | Point
