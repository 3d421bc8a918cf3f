"""A verdict's sentences, from its kind, case, culprit and evidence alone.

Templates are format strings. Outside text is always made printable, and these formats are added:

    {x:time} {x:size} {x:percent}   12 ms, 4 MiB, 73%
    {x:#request}                    1 request, 1,200 requests
    {x:portion}                     of a share: all, most, some
    {x:mostly}                      of a share: nothing if it is whole, else "mostly "
    {x:shell}                       quoted for a shell
    {names:many peers}              "a, b and c", or the text given if there are none
"""

import shlex
from collections.abc import Callable
from string import Formatter
from typing import Any

from otel_lens.model import Attributes, text
from otel_lens.verdicts.rule import RULES, Wording

CLOSED = "closed"

_CLOSED = Wording(
    "The {kind} {peak} for {affected} is over: it has not come back for {quiet:time}.",
    "Nothing to do now. If it comes back, follow the step in the verdict that opened this incident.",
)
_LOSSY = " (some events were lost, so these figures are incomplete)."

_FORMATS: dict[str, Callable[[Any], str]] = {
    "time": text.seconds,
    "size": text.size,
    "percent": lambda share: f"{share:.0%}",
    "portion": lambda share: "all" if share >= 1 else "most" if share > 0.5 else "some",
    "mostly": lambda share: "mostly " if 0 < share < 1 else "",
    "shell": lambda value: shlex.quote(str(value)),
}


class _Sentence(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, tuple):
            *others, last = value or (format_spec or "several workloads",)
            written = f"{', '.join(others)} and {last}" if others else last
        elif format_spec.startswith("#"):
            plural = "es" if format_spec.endswith("s") else "s"
            written = f"{value:,} {format_spec[1:]}{'' if value == 1 else plural}"
        elif format_spec in _FORMATS:
            written = _FORMATS[format_spec](value)
        else:
            written = format(value, format_spec)
        return text.printable(written)


def word(kind: str, case: str, culprit: tuple[str, ...], evidence: Attributes) -> Wording:
    """The summary and the next step. Raises KeyError for a kind or case that this release lacks."""
    templates = _CLOSED if case == CLOSED else RULES[kind].wording[case]
    values = {**evidence, "kind": kind, "culprit": culprit}
    summary, next_step = (_Sentence().vformat(template, (), values) for template in templates)
    return Wording(summary.removesuffix(".") + _LOSSY if evidence.get("incomplete") else summary, next_step)
