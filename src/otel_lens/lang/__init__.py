"""Messages in the user's language. The English text is the key; each other language is a folder of TOML.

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
from collections.abc import Mapping
from pathlib import Path
from string import Formatter
from typing import Any

from otel_lens.model import text

ENGLISH = "en"
LANGUAGES = (ENGLISH, "ja")
#: Japanese commas, full stops and opening brackets bring their own space.
_STOPS = ("、", "。", "（")


def message(english: str) -> str:
    """Marks a constant that is translated where it is used, so that the catalogues' test finds it."""
    return english


@functools.lru_cache(maxsize=1024)
def parsed(template: str) -> tuple[tuple[str, str, str], ...]:
    """Each stretch of plain text, with the name and format of the placeholder after it, if any."""
    return tuple((literal, name or "", spec or "") for literal, name, spec, _ in Formatter().parse(template))


def placeholders(template: str) -> dict[str, set[str]]:
    """The names that it takes, each with its formats."""
    found: dict[str, set[str]] = {}
    for _literal, name, spec in parsed(template):
        if name:
            found.setdefault(name, set()).add(spec)
    return found


def texts_in(folder: Path) -> dict[str, Any]:
    """The entries of all its TOML files."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    files = (tomllib.loads(file.read_text("utf-8")) for file in sorted(folder.glob("*.toml")))
    return {key: value for file in files for key, value in file.items()}


class Translator:
    """Bind one to `_`. `_("Disks")` translates, and `_("{n:#disk}", n=2)` fills the message in too."""

    def __init__(self, lang: str, messages: Mapping[str, str]) -> None:
        self.lang = lang
        self._messages = messages

    def __call__(self, english: str, /, **values: object) -> str:
        """What the catalogue lacks stays English."""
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
    """Japanese puts a space beside a value in Latin letters, and none beside one in its own."""
    before, after = left.removesuffix(" "), right.removeprefix(" ")
    if before.endswith(_STOPS) or (text.is_wide(before[-1:]) and text.is_wide(after[:1])):
        return before + after
    return left + right if left or right != " " else ""


@functools.cache
def translator(lang: str) -> Translator:
    return Translator(lang, {} if lang == ENGLISH else texts_in(Path(__file__).with_name(lang)))
