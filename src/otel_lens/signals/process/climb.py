"""Follows one process's memory, to tell a steady climb from a step or from churn."""

from itertools import pairwise

#: A fall of less than this many bytes, or of less than this share, is an allocator's noise.
_NOISE, _NOISE_SHARE = 1 << 20, 0.01
#: Samples come at ticks, so those of a whole period may span a little less.
_NEARLY = 0.98
_PARTS = 3


class Climb:
    """The samples since memory last fell or stood still, as far back as one period."""

    __slots__ = ("_highest", "_samples")

    def __init__(self) -> None:
        self._samples: list[tuple[int, int]] = []
        self._highest = 0

    def add(self, time_ns: int, size: int, period_ns: int) -> None:
        samples = self._samples
        fell = size < self._highest - max(_NOISE, self._highest * _NOISE_SHARE)
        if fell or (samples and size <= samples[0][1]):
            samples.clear()
        self._highest = max(self._highest, size) if samples else size
        samples.append((time_ns, size))
        while len(samples) > 1 and time_ns - samples[1][0] >= period_ns * _NEARLY:
            del samples[0]

    def rate(self, period_ns: float) -> float:
        """Returns bytes a second in the slowest third of the climb, or 0 if it is shorter than the period.

        One large allocation, or a load that has ended, then gives no rate.
        """
        samples = self._samples
        if len(samples) <= _PARTS or (length := samples[-1][0] - samples[0][0]) < period_ns * _NEARLY:
            return 0
        times = (samples[0][0] + length * part / _PARTS for part in range(_PARTS + 1))
        marks = [min(samples, key=lambda sample: abs(sample[0] - time_ns)) for time_ns in times]
        rates = ((b[1] - a[1]) * 1e9 / max(b[0] - a[0], 1) for a, b in pairwise(marks))
        return max(min(rates), 0)
