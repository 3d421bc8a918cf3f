"""The rare records that the kernel sends one by one, each to whoever asked for its kind."""

from collections.abc import Callable
from typing import Any

from otel_lens.loader import Kernel


class Notices:
    def __init__(self, kernel: Kernel) -> None:
        self._ring = kernel.notices
        self._readers: dict[int, tuple[Any, Callable[[Any], object]]] = {}

    def subscribe(self, number: int, layout: Any, reader: Callable[[Any], object]) -> None:
        self._readers[number] = layout, reader

    def read(self) -> None:
        for record in self._ring.take():
            if subscription := self._readers.get(int.from_bytes(record[:4], "little")):
                layout, reader = subscription
                reader(layout.from_buffer_copy(record))
