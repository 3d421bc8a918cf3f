"""Where one application span's time went."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.model.observations import Interval
from otel_lens.model.timeline import Cause


@dataclass(frozen=True, slots=True)
class SlowSpan:
    #: Its `time budget` span.
    budget: Interval
    #: They add up to that span's duration.
    causes_ns: Mapping[Cause, int]
    partial: bool
