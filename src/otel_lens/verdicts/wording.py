"""A verdict's sentences, in any language, from its kind, case, culprit and evidence alone.

`otel_lens.lang` lists the formats that templates may use.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from otel_lens.lang import ENGLISH, Translator, message, placeholders, translator
from otel_lens.model import Attributes, Value, Verdict
from otel_lens.verdicts.rule import RULES, Wording

CLOSED = "closed"

_CLOSED = Wording(
    message("The {kind} {peak} for {affected} is over: it has not come back for {quiet:time}."),
    message("Nothing to do now. If it comes back, follow the step in the verdict that opened this incident."),
)
_PEAKS = {"caution": message("caution"), "warning": message("warning")}

#: From the evidence and `culprit` to further values for the templates.
Phrases = Callable[[Mapping[str, Any], Translator], Mapping[str, object]]
_PHRASES: dict[str, Phrases] = {}


def phrases(kind: str) -> Callable[[Phrases], Phrases]:
    """Declares how names in a kind's evidence become words, where a case for each would be too many."""

    def declare(function: Phrases) -> Phrases:
        _PHRASES[kind] = function
        return function

    return declare


def word(
    kind: str, case: str, culprit: tuple[str, ...], evidence: Attributes, lang: str = ENGLISH
) -> Wording:
    """The summary and the next step. Raises KeyError for a kind or case that this release lacks."""
    _, cases = translator(lang), RULES[kind].wording
    values: dict[str, Any] = {**evidence, "kind": kind, "culprit": culprit}
    if case == CLOSED:
        values["peak"] = _(_PEAKS[values["peak"]])
    elif kind in _PHRASES:
        values |= _PHRASES[kind](values, _)
    summary, next_step = (_(template, **values) for template in (_CLOSED if case == CLOSED else cases[case]))
    if evidence.get("incomplete"):
        summary = _("{clause} (some events were lost, so these figures are incomplete).", clause=summary[:-1])
    return Wording(summary, next_step)


def reworded(verdict: Verdict, lang: str) -> Verdict:
    """A recorded verdict in that language, or as it was stored if another release's terms do not fit."""
    try:
        summary, next_step = word(verdict.kind, verdict.case, verdict.culprit, verdict.evidence, lang)
    except (LookupError, TypeError, ValueError, OverflowError):
        return verdict
    return replace(verdict, summary=summary, next_step=next_step)


def step_evidence(verdict: Verdict) -> dict[str, Value]:
    """All that `quoted_step` needs, for another verdict that repeats this one's next step."""
    values = {**verdict.evidence, "culprit": verdict.culprit}
    taken = placeholders(RULES[verdict.kind].wording[verdict.case].next_step)
    return {"case": verdict.case, **{name: value for name, value in values.items() if name in taken}}


def quoted_step(kind: str, evidence: Mapping[str, Any], _: Translator) -> str:
    return _(RULES[kind].wording[evidence["case"]].next_step, **evidence)
