"""Translates messages into the user's language, and fills in their values.

The English text is the key. Another language's catalogue is a set of TOML files: `lang/<language>/*.toml` for
the engine's messages, and `signals/<name>/<language>.toml` for each signal's.

A message is a format string. Values are always made printable, and these formats are added:

    {x:time} {x:size} {x:percent}   12 ms, 4 MiB, 73%
    {x:#request}                    1 request, 1,200 requests (English plurals only)
    {x:portion}                     of a share: all, most, some
    {x:mostly}                      of a share: nothing if it is whole, else "mostly "
    {x:shell}                       quoted for a shell
    {names:many peers}              "a, b and c", or the text given if there are none
"""

import functools
import operator
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Formatter
from typing import Any

from otel_lens import signals
from otel_lens.model import text

ENGLISH = "en"
LANGUAGES = (ENGLISH, "ja")
#: No space is written after these: a Japanese comma, full stop or opening bracket is wide enough already.
_STOPS = ("、", "。", "（")


def message(english: str) -> str:
    """Returns the text unchanged. It marks a constant that is translated later, so that tests find it."""
    return english


@functools.lru_cache(maxsize=1024)
def parsed(template: str) -> tuple[tuple[str, str, str], ...]:
    """Splits a template into (literal text, placeholder name, format). The last name may be empty."""
    return tuple((literal, name or "", spec or "") for literal, name, spec, _ in Formatter().parse(template))


def placeholders(template: str) -> dict[str, set[str]]:
    """Returns the names of a template's placeholders, each with the formats that it is used with."""
    found: dict[str, set[str]] = {}
    for _literal, name, spec in parsed(template):
        if name:
            found.setdefault(name, set()).add(spec)
    return found


def read_toml(files: Iterable[Path]) -> dict[str, Any]:
    """Returns the top-level entries of these TOML files, merged into one dictionary."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return {key: value for file in files for key, value in tomllib.loads(file.read_text("utf-8")).items()}


def catalogue_files(lang: str) -> list[Path]:
    """Returns the files that hold a language's translations: the engine's, then each signal's."""
    return [*sorted(Path(__file__).with_name(lang).glob("*.toml")), *signals.files(f"{lang}.toml")]


class Translator:
    """Translates into one language. Name it `_`, so that tests find the messages that it is called with.

    `_("Disks")` translates, and `_("{n:#disk}", n=2)` also fills in the values.
    """

    def __init__(self, lang: str, messages: Mapping[str, str]) -> None:
        self.lang = lang
        self._messages = messages

    def __call__(self, english: str, /, **values: object) -> str:
        """Returns the translated message with its values. A message that has no translation stays English."""
        template = self._messages.get(english, english)
        if not values:
            return template
        written, join = "", operator.add if self.lang == ENGLISH else _joined
        for literal, name, spec in parsed(template):
            written = join(written, literal)
            if name:
                written = join(written, text.printable(self._format(values[name], spec)))
        return written

    def _format(self, value: Any, spec: str) -> str:
        """Returns a value as text, in one of the module docstring's formats or one of Python's own."""
        _ = self
        if isinstance(value, tuple):
            *others, last = value or (spec or _("several workloads"),)
            return _("{others} and {last}", others=_(", ").join(others), last=last) if others else str(last)
        if spec.startswith("#"):
            return f"{value:,} {spec[1:]}" + ("" if value == 1 else "es" if spec.endswith("s") else "s")
        match spec:
            case "time":
                number, unit = text.seconds(value).split()
                return _("{number} s", number=number) if unit == "s" else f"{number} {unit}"
            case "size":
                return text.size(value)
            case "percent":
                return f"{value:.0%}"
            case "portion":
                return _("all") if value >= 1 else _("most") if value > 0.5 else _("some")
            case "mostly":
                return _("mostly ") if 0 < value < 1 else ""
            case "shell":
                return shlex.quote(str(value))
        return format(value, spec)


def _joined(left: str, right: str) -> str:
    """Joins two pieces of a Japanese message, keeping a space between them only beside Latin text."""
    before, after = left.removesuffix(" "), right.removeprefix(" ")
    if before.endswith(_STOPS) or (text.is_wide(before[-1:]) and text.is_wide(after[:1])):
        return before + after
    return left + right if left or right != " " else ""


@functools.cache
def translator(lang: str) -> Translator:
    """Returns the translator for a language. Its catalogue is read on the first call."""
    return Translator(lang, {} if lang == ENGLISH else read_toml(catalogue_files(lang)))
