"""Counts what the agent itself loses, for `lens.agent.dropped`."""

import threading
from collections import Counter

from otel_lens.model import Drop


class Losses:
    """Counts of lost data, by probe and reason. Any thread may add to them."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, bool]] = Counter()
        self._lock = threading.Lock()

    def add(self, probe: str, reason: str, count: int = 1, *, lossy: bool = False) -> None:
        """Counts a loss. Pass `lossy` if it leaves events out of the totals."""
        with self._lock:
            self._counts[probe, reason, lossy] += count

    def take(self) -> list[Drop]:
        """Returns the losses since the last call."""
        with self._lock:
            drops = [Drop(probe, reason, n, lossy) for (probe, reason, lossy), n in self._counts.items() if n]
            self._counts.clear()
        return drops
