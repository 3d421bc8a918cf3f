"""The axes of the page's charts, with ticks at round values.

A position is a percentage: from the left on a horizontal axis, and from the top on a vertical one.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from otel_lens.model.text import seconds
from otel_lens.report.html.series import SECOND_NS

Formatter = Callable[[float], str]

_DAY_S = 86400
_CLOCK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_MOST_TICKS = 4


class Tick(NamedTuple):
    """A labelled mark at a position on an axis."""

    at: float
    label: str


class Scale(NamedTuple):
    """An axis: a function from a value to its position, and the ticks to draw."""

    position: Callable[[float], float]
    ticks: list[Tick]


def round_up(value: float) -> float:
    """Rounds up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= value * 0.999)


def linear(highest: float, write: Formatter, *, binary: bool = False) -> Scale:
    """Returns a vertical axis from 0 to at least `highest`. With `binary`, its step is a power of two."""
    least = max(highest, 1e-9) / _MOST_TICKS
    step = 2.0 ** math.ceil(math.log2(least)) if binary else round_up(least)
    steps = max(math.ceil(highest / step - 0.001), 1)
    ticks = [Tick(100 - 100 * n / steps, write(n * step) if n else "0") for n in range(steps + 1)]
    return Scale(lambda value: 100 - 100 * max(value, 0) / (steps * step), ticks)


def logarithmic(lowest_s: float, highest_s: float) -> Scale:
    """Returns a vertical axis of durations that covers the range, with ticks at powers of ten."""
    low = math.floor(math.log10(lowest_s))
    high = max(math.ceil(math.log10(highest_s)), low + 1)
    step = math.ceil((high - low) / _MOST_TICKS)
    high += (low - high) % step

    def position(value: float) -> float:
        return 100 * (high - math.log10(value)) / (high - low)

    powers = range(low, high + 1, step)
    return Scale(position, [Tick(position(10.0**power), seconds(10.0**power)) for power in powers])


def clock(first_ns: int, last_ns: int) -> Scale:
    """Returns a horizontal axis of Unix time in nanoseconds, with ticks at round local times."""

    def position(time_ns: float) -> float:
        return 100 * (time_ns - first_ns) / max(last_ns - first_ns, 1)

    least = (last_ns - first_ns) / SECOND_NS / _MOST_TICKS
    step = next((step for step in _CLOCK_STEPS_S if step >= least), math.ceil(least / _DAY_S) * _DAY_S)
    form = "%m-%d" if step >= _DAY_S else "%H:%M" if step >= 60 else "%H:%M:%S"
    first_s = -(-first_ns // SECOND_NS)
    first_s += -(first_s + time.localtime(first_s).tm_gmtoff) % min(step, _DAY_S)
    times = range(first_s, last_ns // SECOND_NS + 1, step)
    ticks = [Tick(position(at * SECOND_NS), time.strftime(form, time.localtime(at))) for at in times]
    return Scale(position, ticks)


def elapsed(duration_ns: int) -> list[Tick]:
    """Returns the ticks of a horizontal axis that runs from 0 to the duration."""
    step = max(round(round_up(duration_ns / _MOST_TICKS)), 1)
    return [Tick(100 * at / duration_ns, seconds(at / SECOND_NS)) for at in range(0, duration_ns + 1, step)]
