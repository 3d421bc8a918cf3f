"""Makes untrusted text safe to print, and formats quantities for reading."""

import math
import signal
import unicodedata

_SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}


def decode(raw: bytes) -> str:
    """Decodes a NUL-terminated string, replacing bytes that are not valid UTF-8."""
    return raw.partition(b"\0")[0].decode(errors="replace")


def printable(text: str) -> str:
    """Returns the text with control characters, such as ESC and line breaks, escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_wide(char: str) -> bool:
    """Returns whether a character takes two columns, as Japanese does. False for the empty string."""
    return bool(char) and unicodedata.east_asian_width(char) in "WF"


def signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number) or f"SIG{number}"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = min(int(math.log(max(value, 1), step) + 1e-9), len(units) - 1)
    scaled = value / step**power
    return f"{scaled:.0f} {units[power]}" if scaled >= 10 else f"{scaled:.2g} {units[power]}"


def seconds(value: float) -> str:
    """Formats a duration in a fitting unit, such as `12 ms`."""
    return _scaled(value * 1e9, 1000, ("ns", "µs", "ms", "s")) if value else "0 s"


def size(value: float) -> str:
    """Formats a number of bytes in a fitting unit, such as `4 MiB`."""
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))
