"""Lines of styled text, measured in a terminal's columns."""

import re
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size

from otel_lens.model.text import printable
from otel_lens.report.wrapping import wrap

Style = Literal["plain", "bold", "faint", "accent", "ok", "caution", "warning"]


class StyledText(NamedTuple):
    """A run of text in one style."""

    text: str
    style: Style = "plain"


Line = list[StyledText]


def width_of(line: Line) -> int:
    return sum(cell_len(segment.text) for segment in line)


def fitted(text: str, width: int, *, right: bool = False) -> str:
    """Returns the text padded or cut to exactly `width` columns.

    Text that is too long loses its middle, because names tend to differ at their ends.
    """
    if cell_len(text) > width:
        tail = set_cell_size(text[::-1], (width - 1) // 2)[::-1]
        return f"{set_cell_size(text, width // 2)}…{tail}"
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def hanging(lead: Line, text: str, style: Style, width: int) -> list[Line]:
    """Returns `lead` and the wrapped text, with every line starting where `lead` ends.

    Text between backticks is bold.
    """
    indent, quotes = width_of(lead), 0
    lines: list[Line] = []
    for line in wrap(printable(text), max(width - indent, 10)):
        lines.append([StyledText(" " * indent)] if lines else [*lead])
        for part in re.split("(`)", line):
            quotes += part == "`"
            lines[-1].append(StyledText(part, "faint" if part == "`" else "bold" if quotes % 2 else style))
    return lines
