"""Waits for the application's locks and the kernel's."""

from typing import Any, ClassVar

from otel_lens.model import Attributes, LensError
from otel_lens.semconv import lock
from otel_lens.sensor.probe import BpfProbe, EventKind, slow


class LockProbe(BpfProbe):
    name = "lock"
    default = False
    settings = (slow("lock", "100ms", "A wait"),)
    optional_hooks: ClassVar = {
        "waits for the kernel's own locks are not seen": ("contention_begin", "contention_end"),
    }

    def start(self) -> None:
        super().start()
        self._kinds = self.object.layouts.named("lock_kind")
        self.blind_spots = [LensError(spot.cause, "Use Linux 5.19 or later") for spot in self.blind_spots]

    def event_kinds(self) -> tuple[EventKind, ...]:
        return (EventKind(lock.WAIT, "EVENT_WAIT", "lock_detail", self._describe),)

    def _describe(self, wait: Any) -> tuple[str, Attributes]:
        return lock.WAIT_SPAN, {lock.KIND: self._kinds(wait.kind).name.removeprefix("KIND_").lower()}


PROBE = LockProbe
