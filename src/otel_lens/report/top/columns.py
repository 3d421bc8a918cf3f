"""The declarations of `top`'s tables, called panels, and of their columns. Signals list them in `VIEW`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from otel_lens.model.records import Point
from otel_lens.semconv import Metric
from otel_lens.semconv.common import ERROR_TYPE

#: How a column reduces its metric's recent points to one figure:
#:   rate      a counter's gain, or a histogram's events, per second
#:   busy      the share of the time that a histogram's events took
#:   p99       the 99th percentile of a histogram's durations, in seconds
#:   level     a gauge's latest sample
#:   failures  a count over the whole minute that is kept, so that a burst is not missed; it is highlighted
Statistic = Literal["rate", "busy", "p99", "level", "failures"]


@dataclass(frozen=True, eq=False)
class Column:
    """One figure for each row of a panel, computed from one metric."""

    heading: str
    metric: Metric
    statistic: Statistic
    format: Callable[[float], str]
    _: KW_ONLY
    #: Selects the points that count.
    accepts: Callable[[Point], bool] = lambda point: True
    #: Gives the column a sparkline. Its full height stands for this value or its peak, whichever is larger.
    sparkline_scale: float | None = None
    #: Its position in the Workloads panel, among other signals' columns. Other panels ignore it.
    order: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Panel:
    """One table of `top`. It is hidden while it has no rows."""

    title: str
    #: Panels with lower numbers stand higher on the screen.
    order: int
    #: Returns the name of the row that a point belongs to.
    row_name: Callable[[Point], str]
    #: A narrow terminal drops the last ones first.
    columns: tuple[Column, ...]
    #: Sorts the rows by name. Otherwise those that a verdict names come first, then the busiest.
    sort_by_name: bool = False


def failed(point: Point) -> bool:
    """Tells whether a point counts failed events. It is meant for `Column.accepts`."""
    return ERROR_TYPE in point.attributes


def having(key: str, value: str) -> Callable[[Point], bool]:
    """Returns a filter for `Column.accepts` that selects the points whose attribute has that value."""
    return lambda point: point.attributes.get(key) == value
