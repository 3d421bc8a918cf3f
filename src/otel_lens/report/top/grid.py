"""One table of the live view, fitted to the terminal's width."""

import math
from collections.abc import Mapping

from rich.cells import cell_len

from otel_lens.lang import Translator
from otel_lens.model import Level
from otel_lens.model.text import printable
from otel_lens.report.tables import NOTHING
from otel_lens.report.top.board import KEPT_S, OTHERS, RECENT_S, History, Row
from otel_lens.report.top.columns import Column, Panel
from otel_lens.report.top.lines import Line, Piece, Style, fitted

BARS = "▁▂▃▄▅▆▇█"

_GAP = 2
_SHORTEST_SPARK, _LONGEST_SPARK = 8, KEPT_S // 2
#: Room for any likely figure, so that columns stand still.
_FIGURE, _SPEED = 7, 10


def sparkline(history: History | None, full: float, now: int, width: int) -> str:
    """A second a column, the latest on the right. A second in which nothing happened is blank."""
    values = [history.over(second, 1) if history else None for second in range(now - width + 1, now + 1)]
    top = max([full, *(value or 0 for value in values)])
    return "".join(" " if v is None else BARS[max(math.ceil(len(BARS) * v / top) - 1, 0)] for v in values)


class Grid:
    """`alarmed` names the rows that an open verdict is about."""

    def __init__(
        self, panel: Panel, rows: Mapping[str, Row], alarmed: Mapping[str, Level], now: int, _: Translator
    ) -> None:
        self._panel, self._rows, self._alarmed, self._now, self._ = panel, rows, alarmed, now, _
        self.names = sorted(rows, key=self._order)

    def lines(self, width: int, name_width: int, most_rows: int) -> list[Line]:
        _, names = self._, self.names[:most_rows]
        widths, sparks = self._fit(width - name_width)
        heading = [Piece(fitted(_(self._panel.title), name_width), "bold")]
        for column, room in widths.items():
            room += sparks.get(column, 0)
            heading.append(Piece(fitted(_(column.heading), room, right=True), "faint"))
        lines = [heading]
        for name in names:
            level = self._alarmed.get(name)
            shown = fitted(_(name) if name == OTHERS else printable(name), name_width - _GAP)
            lines.append([Piece(f"{'!' if level else ' '} {shown}", level or "plain")])
            for column, room in widths.items():
                lines[-1] += self._cell(self._rows[name], column, room, sparks.get(column, 0))
        if more := len(self.names) - len(names):
            lines.append([Piece("  " + _("and {count:,} more", count=more), "faint")])
        return lines

    def _cell(self, row: Row, column: Column, width: int, spark_width: int) -> Line:
        """The sparkline runs up to the figure, which is its present."""
        spark = sparkline(row.get(column), column.spark or 1, self._now, spark_width)
        value = self._figure(row, column)
        text = fitted(NOTHING if value is None else column.write(value), width - _GAP, right=True)
        style: Style = "faint" if value is None else "caution" if column.shows == "faults" else "plain"
        return [Piece(" " * _GAP + spark, "accent"), Piece(text, style)]

    def _figure(self, row: Row, column: Column, seconds: int = RECENT_S) -> float | None:
        return row[column].over(self._now, min(seconds, max(self._now, 1))) if column in row else None

    def _order(self, name: str) -> tuple[object, ...]:
        """Over twice the figures' time, so that rows seldom change places."""
        if self._panel.by_name:
            return len(name), name
        row, columns = self._rows[name], self._panel.columns
        weights = [
            self._figure(row, column, 2 * RECENT_S) or 0 for column in columns if column.shows != "p99"
        ]
        return name not in self._alarmed, [-weight for weight in weights], name

    def _fit(self, room: int) -> tuple[dict[Column, int], dict[Column, int]]:
        """The widths of the columns that fit, and of their sparklines. The first sparkline always stays."""
        room -= _SHORTEST_SPARK
        widths: dict[Column, int] = {}
        for column in self._panel.columns:
            if widths and not any(column in row for row in self._rows.values()):
                continue
            figure = _SPEED if column.metric.unit == "By" and column.shows == "rate" else _FIGURE
            width = _GAP + max(cell_len(self._(column.heading)), figure + bool(column.spark))
            if widths and width > room:
                break
            widths[column], room = width, room - width
        room += _SHORTEST_SPARK
        sparked = [column for column in widths if column.spark][: max(room // _SHORTEST_SPARK, 1)]
        length = min(room // len(sparked), _LONGEST_SPARK)
        return widths, dict.fromkeys(sparked if length > 0 else (), length)
