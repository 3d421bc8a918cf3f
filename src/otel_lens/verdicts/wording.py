"""Writes a verdict's sentences, in any language, from its kind, case, culprit and evidence alone.

`otel_lens.lang` lists the formats that templates may use.
"""

from dataclasses import replace
from typing import Any

from otel_lens.lang import ENGLISH, Translator, message, translator
from otel_lens.model import Attributes, Verdict
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.phrases import PHRASES
from otel_lens.verdicts.rule import Wording

#: The case of a verdict that closes an incident. All kinds share its wording.
CLOSED = "closed"

_CLOSED = Wording(
    message("The {kind} {peak} for {affected} is over: it has not come back for {quiet:time}."),
    message("Nothing to do now. If it comes back, follow the step in the verdict that opened this incident."),
)
_EXCUSED = Wording(
    message("The {kind} {peak} for {affected} is over: it was retrying, and has now got through."),
    _CLOSED.next_step,
)
_PEAKS = {"caution": message("caution"), "warning": message("warning")}


def word(
    kind: str, case: str, culprit: tuple[str, ...], evidence: Attributes, lang: str = ENGLISH
) -> Wording:
    """Returns the summary and the next step. Raises KeyError for a kind or case that is unknown here."""
    _, cases = translator(lang), RULES[kind].wording
    values: dict[str, Any] = {**evidence, "kind": kind, "culprit": culprit}
    if "slowest" in evidence:
        values |= _tail_phrases(evidence, _)
    if case == CLOSED:
        values["peak"] = _(_PEAKS[values["peak"]])
    elif kind in PHRASES:
        values |= PHRASES[kind](values, _)
    closing = _EXCUSED if evidence.get("excused") else _CLOSED
    summary, next_step = (_(template, **values) for template in (closing if case == CLOSED else cases[case]))
    if evidence.get("incomplete"):
        summary = _("{clause} (some events were lost, so these figures are incomplete).", clause=summary[:-1])
    return Wording(summary, next_step)


def _tail_phrases(evidence: Attributes, _: Translator) -> dict[str, str]:
    """Returns the words for a `Tail`: which events were `slow`, and what they `took`."""
    if "slow_events" in evidence:
        return {"slow": _("{slow_events:,}", **evidence), "took": _("{latency:time} on average", **evidence)}
    return {
        "slow": _("the slowest {slowest:percent}", **evidence),
        "took": _("{latency:time} or more", **evidence),
    }


def reworded(verdict: Verdict, lang: str) -> Verdict:
    """Returns a recorded verdict in that language.

    If its kind, case or evidence comes from another release and does not fit, it is returned as it was
    stored.
    """
    try:
        summary, next_step = word(verdict.kind, verdict.case, verdict.culprit, verdict.evidence, lang)
    except (LookupError, TypeError, ValueError, OverflowError):
        return verdict
    return replace(verdict, summary=summary, next_step=next_step)
