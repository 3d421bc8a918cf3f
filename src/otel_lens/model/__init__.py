"""The plain records that pass between the folders. Times are nanoseconds; instants are Unix time."""

from otel_lens.model.errors import LensError
from otel_lens.model.observations import Attributes, Batch, Drop, Interval, Reading, Tally, Value
from otel_lens.model.owner import Owner, SpanRef, Workload
from otel_lens.model.totals import Totals
from otel_lens.model.verdict import IncidentState, Level, Verdict

__all__ = [
    "Attributes",
    "Batch",
    "Drop",
    "IncidentState",
    "Interval",
    "LensError",
    "Level",
    "Owner",
    "Reading",
    "SpanRef",
    "Tally",
    "Totals",
    "Value",
    "Verdict",
    "Workload",
]
