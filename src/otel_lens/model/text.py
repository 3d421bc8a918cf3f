"""Outside text made safe, and quantities made readable."""

import math
import unicodedata


def decode(raw: bytes) -> str:
    """A C string of any bytes, as valid text."""
    return raw.partition(b"\0")[0].decode(errors="replace")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, such as escapes and line breaks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_wide(char: str) -> bool:
    """Whether it takes two columns, as Japanese does. The empty string does not."""
    return bool(char) and unicodedata.east_asian_width(char) in "WF"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = min(int(math.log(max(value, 1), step) + 1e-9), len(units) - 1)
    scaled = value / step**power
    return f"{scaled:.0f} {units[power]}" if scaled >= 10 else f"{scaled:.2g} {units[power]}"


def seconds(value: float) -> str:
    return _scaled(value * 1e9, 1000, ("ns", "µs", "ms", "s")) if value else "0 s"


def size(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))
