"""Dispatches notices: the rare records that probes send one by one, through the ring buffer."""

from collections.abc import Callable
from typing import Any

from otel_lens.loader import Kernel


class Notices:
    def __init__(self, kernel: Kernel) -> None:
        self._ring = kernel.notices
        self._readers: dict[int, tuple[Any, Callable[[Any], object]]] = {}

    def subscribe(self, number: int, layout: Any, reader: Callable[[Any], object]) -> None:
        """Has `reader` called, on the loop thread, with each notice of this number, parsed as `layout`."""
        self._readers[number] = layout, reader

    def read(self) -> None:
        """Passes each waiting notice to its reader. Those that have no reader are discarded."""
        for record in self._ring.take():
            if subscription := self._readers.get(int.from_bytes(record[:4], "little")):
                layout, reader = subscription
                reader(layout.from_buffer_copy(record))
