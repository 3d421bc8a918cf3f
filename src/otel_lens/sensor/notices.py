"""Dispatches notices: the rare records that probes send one by one, through the ring buffer."""

from collections.abc import Callable
from typing import Any

from otel_lens.loader import Kernel
from otel_lens.model.guard import Guard, Part

#: The part that reads the notices that belong to no probe.
TRACKING = Part("core", "tracking of processes")


class Notices:
    def __init__(self, kernel: Kernel, guard: Guard) -> None:
        self._ring, self._guard = kernel.notices, guard
        self._readers: dict[int, tuple[Any, Callable[[Any], object], Part]] = {}
        #: The part that is blamed if a reader that subscribes now fails. The sensor names each probe in turn.
        self.subscriber = TRACKING

    def subscribe(self, number: int, layout: Any, reader: Callable[[Any], object]) -> None:
        """Has `reader` called, on the loop thread, with each notice of this number, parsed as `layout`."""
        self._readers[number] = layout, reader, self.subscriber

    def read(self) -> None:
        """Passes each waiting notice to its reader. Those that have no reader are discarded."""
        for record in self._ring.take():
            if subscription := self._readers.get(int.from_bytes(record[:4], "little")):
                layout, reader, part = subscription
                self._guard.run(part, reader, layout.from_buffer_copy(record))
