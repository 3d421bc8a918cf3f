"""Where lines end. English breaks at spaces, and Japanese between most of its characters."""

import re
from itertools import pairwise

from rich.cells import cell_len

_JAPANESE = "\u3000-\u9fff\uff00-\uff60"
_KATAKANA = "\u30a1-\u30fa\u30fc"
_OPENING = "「『（"
_NEVER_FIRST = "、。・」』ーっゃゅょ々）：；！？"
#: What stays on one line: a word in Latin letters or katakana, or one other character, with its punctuation.
_PIECE = re.compile(rf"[{_OPENING}]*(?:[^ {_JAPANESE}]+|[{_KATAKANA}]+|[^ ])[{_NEVER_FIRST}]*")


def breaks(text: str, width: int) -> list[int]:
    """Where each line after the first begins. A piece wider than a line is cut."""
    starts = [0]
    for piece in _PIECE.finditer(text):
        if cell_len(text[starts[-1] : piece.end()]) <= width:
            continue
        if piece.start() > starts[-1]:
            starts.append(piece.start())
        for position in range(piece.start() + 1, piece.end()):
            if cell_len(text[starts[-1] : position + 1]) > width:
                starts.append(position)
    return starts[1:]


def wrap(text: str, width: int) -> list[str]:
    return [text[start:end].rstrip() for start, end in pairwise((0, *breaks(text, width), len(text)))]
