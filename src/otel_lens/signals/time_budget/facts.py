"""Where one application span's time went."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.model.observations import Interval
from otel_lens.model.timeline import Cause


@dataclass(frozen=True, slots=True)
class SlowSpan:
    """A span that passed the threshold, with its time by cause."""

    #: Its `time budget` span.
    budget: Interval
    #: Nanoseconds by cause. They add up to that span's duration.
    causes_ns: Mapping[Cause, int]
    #: Whether only some of the span's waits are known.
    partial: bool
    #: Whether it is the `run` span, whose budget follows the command's main thread.
    of_run: bool = False
