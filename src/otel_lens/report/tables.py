"""Tables of evidence. Each module here holds one: a subclass of `Row`, which is found automatically."""

import importlib
from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar

from otel_lens import signals
from otel_lens.lang import ENGLISH, Translator, message, translator
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds, size
from otel_lens.semconv import Metric
from otel_lens.semconv.common import OVERFLOW

KEPT_ROWS = 5000
NOTHING = "-"
_OTHERS = message("(others)")


class Row(ABC):
    title: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]
    #: Headings of the columns that tell rows apart, and of those that `cells` fills.
    labels: ClassVar[tuple[str, ...]]
    figures: ClassVar[tuple[str, ...]]
    #: Tables stand in this order, then by title.
    place: ClassVar[int] = 0

    #: Translates the words in `cells`. Titles and headings are translated for it.
    _: Translator = translator(ENGLISH)

    @staticmethod
    @abstractmethod
    def label(point: Point) -> tuple[str, ...]: ...

    @abstractmethod
    def add(self, point: Point) -> None: ...

    @abstractmethod
    def weight(self) -> tuple[float, ...]:
        """The heaviest rows are shown."""

    @abstractmethod
    def cells(self) -> tuple[str, ...]: ...


class Table:
    def __init__(self, kind: type[Row]) -> None:
        self.kind = kind
        self._names = {metric.name for metric in kind.metrics}
        self._rows: dict[tuple[str, ...], Row] = {}

    def add(self, point: Point) -> None:
        if point.metric.name not in self._names:
            return
        label = self.kind.label(point)
        if OVERFLOW in point.attributes or (label not in self._rows and len(self._rows) >= KEPT_ROWS):
            label = (_OTHERS, *[""] * (len(label) - 1))
        if label not in self._rows:
            self._rows[label] = self.kind()
        self._rows[label].add(point)

    def top(self, count: int, _: Translator = Row._) -> tuple[list[tuple[str, ...]], int]:
        """The heaviest rows, and how many others there are."""
        rows = sorted(self._rows.items(), key=lambda item: ([-part for part in item[1].weight()], item[0]))
        shown = []
        for label, row in rows[:count]:
            row._ = _
            shown.append((*(_(cell) if cell == _OTHERS else cell for cell in label), *row.cells()))
        return shown, len(rows[count:])


def discover() -> list[Table]:
    importlib.import_module(f"{__name__}.drops")
    signals.modules("*view.py")
    return [Table(kind) for kind in sorted(Row.__subclasses__(), key=lambda kind: (kind.place, kind.title))]


def count(value: float) -> str:
    return f"{value:,.0f}" if value else NOTHING


def duration(value_s: float) -> str:
    return seconds(value_s) if value_s else NOTHING


def volume(value: float) -> str:
    return size(value) if value else NOTHING


def by_cause(causes: Counter[str], _: Translator) -> str:
    """Their number, and the cause if they have only one."""
    cause = next(iter(causes)) if len(causes) == 1 else _("(mixed)")
    return f"{causes.total():,} {cause}" if causes else NOTHING


def percentile(totals: Totals, percent: float) -> str:
    return seconds(totals.percentile(percent) / 1e9) if totals.count else NOTHING
