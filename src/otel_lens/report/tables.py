"""The tables of evidence that follow the verdicts. A signal defines one by subclassing `TableRow`."""

from abc import ABC, abstractmethod
from typing import ClassVar

from otel_lens.lang import Translator, message
from otel_lens.model.records import Point
from otel_lens.semconv import Metric
from otel_lens.semconv.common import OVERFLOW

#: Once a table has this many rows, points that would start another are summed in one more.
KEPT_ROWS = 5000
#: Names the row or series that sums whatever is past a limit.
OTHERS = message("(others)")


class TableRow(ABC):
    """One row of a table. The class describes the table, and is listed in its signal's `VIEW`.

    For each point of `metrics`, the table calls `label` to choose a row, creates that row if it is new, and
    passes the point to the row's `add`. To be shown, it sorts the rows by `weight` and calls `cells`.
    The title and headings are written in English, and translated when they are shown.
    """

    title: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    #: The headings of the columns that `label` fills.
    labels: ClassVar[tuple[str, ...]]
    #: The headings of the columns that `cells` fills.
    figures: ClassVar[tuple[str, ...]]
    #: Tables are sorted by this number, then by their English titles.
    order: ClassVar[int] = 0

    @staticmethod
    @abstractmethod
    def label(point: Point) -> tuple[str, ...]:
        """Returns the first cells of the row that the point belongs to. They identify the row."""

    @abstractmethod
    def add(self, point: Point) -> None:
        """Adds a point to the row's sums."""

    @abstractmethod
    def weight(self) -> tuple[float, ...]:
        """Returns the row's sort key. The rows with the largest keys are shown."""

    @abstractmethod
    def cells(self, _: Translator) -> tuple[str, ...]:
        """Returns the text for each heading in `figures`, with any words translated by `_`."""


class Table:
    """Sums metric points into a bounded number of rows of one type."""

    def __init__(self, row_type: type[TableRow]) -> None:
        self.row_type = row_type
        self._metric_names = {metric.name for metric in row_type.metrics}
        self._rows: dict[tuple[str, ...], TableRow] = {}

    def add(self, point: Point) -> None:
        if point.metric.name not in self._metric_names:
            return
        label = self.row_type.label(point)
        if OVERFLOW in point.attributes or (label not in self._rows and len(self._rows) >= KEPT_ROWS):
            label = (OTHERS, *[""] * (len(label) - 1))
        if label not in self._rows:
            self._rows[label] = self.row_type()
        self._rows[label].add(point)

    def top(self, count: int, _: Translator) -> tuple[list[tuple[str, ...]], int]:
        """Returns the cells of the `count` rows of largest weight, and the number of rows left out."""
        rows = sorted(self._rows.items(), key=lambda item: ([-part for part in item[1].weight()], item[0]))
        shown = [
            (*(_(cell) if cell == OTHERS else cell for cell in label), *row.cells(_))
            for label, row in rows[:count]
        ]
        return shown, len(rows[count:])
