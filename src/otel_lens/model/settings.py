"""How a setting is declared. Each package declares its own, and `otel_lens.config` gives them values.

A parser takes a value from TOML, or text from a variable or flag. For a bad one it raises ValueError, with a
description of what is expected.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

#: Parsed values by dotted key, such as `verdicts.disk_slow.caution`.
Settings = Mapping[str, Any]

_UNIT_NS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_UNIT_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_NUMBER = r"\d{1,9}(?:\.\d+)?"


@dataclass(frozen=True)
class Setting:
    """A setting's dotted key, parser, default and documentation."""

    key: str
    parse: Callable[[object], Any]
    #: The default before parsing, as a user would write it.
    default: object
    doc: str


def duration(value: object) -> int:
    """Parses a duration such as `10ms` into nanoseconds."""
    match = re.fullmatch(rf"({_NUMBER}) ?({'|'.join(_UNIT_NS)})", str(value).strip())
    if not match or float(match[1]) * _UNIT_NS[match[2]] > 24 * _UNIT_NS["h"]:
        raise ValueError('a duration of up to 24 hours with its unit, such as "10ms" or "2s"')
    return round(float(match[1]) * _UNIT_NS[match[2]])


def number(value: object) -> float:
    if not re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError("a number from 0 to 999999999")
    return float(str(value))


def size(value: object) -> int:
    """Parses a size such as `1GiB` into bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?({'|'.join(_UNIT_BYTES)})|0", str(value).strip())
    if not match:
        raise ValueError('0, or a size with its unit, such as "500MB" or "1GiB"')
    return round(float(match[1]) * _UNIT_BYTES[match[2]]) if match[1] else 0


def boolean(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def choice(*words: str) -> Callable[[object], str]:
    """Returns a parser that accepts only these words."""

    def parse(value: object) -> str:
        if value not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return str(value)

    return parse
