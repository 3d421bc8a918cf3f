"""Where one application span's time went."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.model.observations import Interval

#: A part of the budget, such as `disk`, and its culprit, such as `nvme0n1`, or "".
Cause = tuple[str, str]


@dataclass(frozen=True, slots=True)
class SlowSpan:
    #: Its `time budget` span.
    budget: Interval
    #: They add up to that span's duration.
    causes_ns: Mapping[Cause, int]
    partial: bool
