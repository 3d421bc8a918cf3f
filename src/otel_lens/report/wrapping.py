"""Wraps text to a width in terminal columns: English at spaces, and Japanese between most characters."""

import re
from itertools import pairwise

from rich.cells import cell_len

_JAPANESE = "\u3000-\u9fff\uff00-\uff60"
_KATAKANA = "\u30a1-\u30fa\u30fc"
_OPENING = "「『（"
_NEVER_FIRST = "、。・」』ーっゃゅょ々）：；！？"
#: Matches text that is not split: a Latin or katakana word, or one other character, with its punctuation.
_PIECE = re.compile(rf"[{_OPENING}]*(?:[^ {_JAPANESE}]+|[{_KATAKANA}]+|[^ ])[{_NEVER_FIRST}]*")


def breaks(text: str, width: int) -> list[int]:
    """Returns the index at which each line after the first begins. A word wider than a line is split."""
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
    """Returns the text as lines of at most `width` columns."""
    return [text[start:end].rstrip() for start, end in pairwise((0, *breaks(text, width), len(text)))]
