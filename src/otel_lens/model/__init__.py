"""The plain records that pass between the packages. Times are nanoseconds; instants are Unix time."""

import importlib
from typing import TYPE_CHECKING

from otel_lens.model.errors import LensError

if TYPE_CHECKING:
    from otel_lens.model.observations import Attributes, Batch, Drop, Interval, Reading, Tally, Value
    from otel_lens.model.owner import Owner, SpanRef, Workload
    from otel_lens.model.totals import Totals
    from otel_lens.model.verdict import IncidentState, Level, Verdict
else:

    def __getattr__(name: str) -> object:
        """Imports a record on first use. They bring in `semconv`, which `--help` should not wait for."""
        for part in ("owner", "verdict", "totals", "observations") if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{part}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
