"""Lays out one panel of `top` to fit the terminal's width."""

import math
from collections.abc import Mapping

from rich.cells import cell_len

from otel_lens.lang import Translator
from otel_lens.model import Level
from otel_lens.model.text import printable
from otel_lens.report.cells import NOTHING
from otel_lens.report.tables import OTHERS
from otel_lens.report.top.board import KEPT_S, RECENT_S, CellHistory, PanelRow
from otel_lens.report.top.columns import Column, Panel
from otel_lens.report.top.lines import Line, Style, StyledText, fitted

BARS = "▁▂▃▄▅▆▇█"

_GAP = 2
_SHORTEST_SPARK, _LONGEST_SPARK = 8, KEPT_S // 2
#: These are wide enough for any likely figure, so that columns do not move as figures change.
_FIGURE_WIDTH, _THROUGHPUT_WIDTH = 7, 10


def sparkline(history: CellHistory | None, full: float, now: int, width: int) -> str:
    """Returns a bar character for each of the last `width` seconds, or a space where nothing happened.

    The latest is on the right. A full bar stands for `full` or the highest value, whichever is larger.
    """
    values = [history.over(second, 1) if history else None for second in range(now - width + 1, now + 1)]
    top = max([full, *(value or 0 for value in values)])
    return "".join(" " if v is None else BARS[max(math.ceil(len(BARS) * v / top) - 1, 0)] for v in values)


class Grid:
    """A panel's rows, sorted and ready to lay out. `alarmed` holds the rows that open verdicts name."""

    def __init__(
        self,
        panel: Panel,
        rows: Mapping[str, PanelRow],
        alarmed: Mapping[str, Level],
        now: int,
        _: Translator,
    ) -> None:
        self._panel, self._rows, self._alarmed, self._now, self._ = panel, rows, alarmed, now, _
        self.names = sorted(rows, key=self._order)

    def lines(self, width: int, name_width: int, max_rows: int) -> list[Line]:
        """Returns the heading, up to `max_rows` rows, and a count of any rows left out."""
        _, names = self._, self.names[:max_rows]
        widths, sparks = self._fit(width - name_width)
        heading = [StyledText(fitted(_(self._panel.title), name_width), "bold")]
        for column, room in widths.items():
            room += sparks.get(column, 0)
            heading.append(StyledText(fitted(_(column.heading), room, right=True), "faint"))
        lines = [heading]
        for name in names:
            level = self._alarmed.get(name)
            shown = fitted(_(name) if name == OTHERS else printable(name), name_width - _GAP)
            lines.append([StyledText(f"{'!' if level else ' '} {shown}", level or "plain")])
            for column, room in widths.items():
                lines[-1] += self._cell(self._rows[name], column, room, sparks.get(column, 0))
        if more := len(self.names) - len(names):
            lines.append([StyledText("  " + _("and {count:,} more", count=more), "faint")])
        return lines

    def _cell(self, row: PanelRow, column: Column, width: int, spark_width: int) -> Line:
        """Returns a cell: its sparkline, which runs up to the present, and then its figure."""
        spark = sparkline(row.get(column), column.sparkline_scale or 1, self._now, spark_width)
        value = self._figure(row, column)
        text = fitted(NOTHING if value is None else column.format(value), width - _GAP, right=True)
        style: Style = "faint" if value is None else "caution" if column.statistic == "failures" else "plain"
        return [StyledText(" " * _GAP + spark, "accent"), StyledText(text, style)]

    def _figure(self, row: PanelRow, column: Column, seconds: int = RECENT_S) -> float | None:
        return row[column].over(self._now, min(seconds, max(self._now, 1))) if column in row else None

    def _order(self, name: str) -> tuple[object, ...]:
        """Returns a row's sort key. It covers twice as long as figures do, so that rows seldom move."""
        if self._panel.sort_by_name:
            return len(name), name
        row, columns = self._rows[name], self._panel.columns
        weights = [
            self._figure(row, column, 2 * RECENT_S) or 0 for column in columns if column.statistic != "p99"
        ]
        return name not in self._alarmed, [-weight for weight in weights], name

    def _fit(self, room: int) -> tuple[dict[Column, int], dict[Column, int]]:
        """Returns the widths of the columns that fit in `room`, and the widths of their sparklines.

        Room for the first sparkline is set aside before the columns are chosen.
        """
        room -= _SHORTEST_SPARK
        widths: dict[Column, int] = {}
        for column in self._panel.columns:
            if widths and not any(column in row for row in self._rows.values()):
                continue
            figure = (
                _THROUGHPUT_WIDTH
                if column.metric.unit == "By" and column.statistic == "rate"
                else _FIGURE_WIDTH
            )
            width = _GAP + max(cell_len(self._(column.heading)), figure + bool(column.sparkline_scale))
            if widths and width > room:
                break
            widths[column], room = width, room - width
        room += _SHORTEST_SPARK
        sparked = [column for column in widths if column.sparkline_scale][: max(room // _SHORTEST_SPARK, 1)]
        length = min(room // len(sparked), _LONGEST_SPARK) if sparked else 0
        return widths, dict.fromkeys(sparked if length > 0 else (), length)
