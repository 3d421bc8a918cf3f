"""A dictionary that cannot grow past a limit."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedDict(OrderedDict[Key, Item]):
    """Keeps the `limit` entries that were assigned last. Reading an entry does not renew it.

    `on_evict` is called with the key and the value of each entry that is pushed out.
    """

    def __init__(self, limit: int, on_evict: Callable[[Key, Item], object] | None = None) -> None:
        super().__init__()
        self._limit, self._on_evict = limit, on_evict

    def __setitem__(self, key: Key, value: Item) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            oldest = self.popitem(last=False)
            if self._on_evict:
                self._on_evict(*oldest)
