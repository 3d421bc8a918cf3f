"""The tables of evidence that follow the verdicts. A signal defines one by subclassing `TableRow`."""

from abc import ABC, abstractmethod
from itertools import compress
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
    #: Those of `figures` whose cells are words, which are aligned left and may wrap.
    wordy: ClassVar[tuple[str, ...]] = ()
    #: Tables are sorted by this number, then by their English titles.
    order: ClassVar[int] = 0

    @staticmethod
    @abstractmethod
    def label(point: Point) -> tuple[str, ...]:
        """Returns the first cells of the row that the point belongs to. They identify the row.

        If there are none, the point belongs to no row.
        """

    @abstractmethod
    def add(self, point: Point) -> None:
        """Adds a point to the row's sums."""

    @abstractmethod
    def weight(self) -> tuple[float, ...]:
        """Returns the row's sort key. The rows with the largest keys are shown. An empty key hides it."""

    @abstractmethod
    def cells(self, _: Translator) -> tuple[str, ...]:
        """Returns the text for each heading in `figures`, with any words translated by `_`."""

    def unknown(self) -> tuple[str, ...]:
        """Returns the headings of figures that it has no data for. A column that no row has is left out."""
        return ()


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
        if not label:
            return
        if OVERFLOW in point.attributes or (label not in self._rows and len(self._rows) >= KEPT_ROWS):
            label = (OTHERS, *[""] * (len(label) - 1))
        if label not in self._rows:
            self._rows[label] = self.row_type()
        self._rows[label].add(point)

    def figures(self) -> list[str]:
        """Returns the headings of the figures that are shown."""
        rows = self._rows.values()
        return [name for name in self.row_type.figures if not all(name in row.unknown() for row in rows)]

    def top(self, count: int, _: Translator) -> tuple[list[tuple[str, ...]], int]:
        """Returns the cells of the `count` rows of largest weight, and the number of rows left out."""
        weighty = (item for item in self._rows.items() if item[1].weight())
        rows = sorted(weighty, key=lambda item: ([-part for part in item[1].weight()], item[0]))
        figures = self.figures()
        kept = [heading in figures for heading in self.row_type.figures]
        shown = [
            (*(_(cell) if cell == OTHERS else cell for cell in label), *compress(row.cells(_), kept))
            for label, row in rows[:count]
        ]
        return shown, len(rows[count:])
