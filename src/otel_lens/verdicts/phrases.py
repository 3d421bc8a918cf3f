"""Lets a rule add to its templates: phrases made from its evidence, and another verdict's next step."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_lens.lang import Translator, placeholders
from otel_lens.model import Verdict
from otel_lens.model.culprits import EvidenceValue, Term
from otel_lens.verdicts.rule import DECLARED

#: Takes the evidence and `culprit`, and returns further values for the templates.
Phrases = Callable[[Mapping[str, Any], Translator], Mapping[str, object]]
PHRASES: dict[str, Phrases] = {}


def phrases(kind: str) -> Callable[[Phrases], Phrases]:
    """Declares the function that turns keywords in a kind's evidence into translated phrases.

    Use it where a wording for each combination of keywords would be too many.
    """

    def declare(function: Phrases) -> Phrases:
        PHRASES[kind] = function
        return function

    return declare


def step_evidence(verdict: Verdict) -> dict[str, EvidenceValue]:
    """Returns the evidence that `quoted_step` needs to word this verdict's next step again."""
    values = {**verdict.typed_evidence, "culprit": verdict.typed_culprit}
    taken = placeholders(DECLARED[verdict.kind].wording[verdict.case].next_step)
    return {"case": Term(verdict.case), **{name: value for name, value in values.items() if name in taken}}


def quoted_step(kind: str, evidence: Mapping[str, Any], _: Translator) -> str:
    """Returns another verdict's next step in the reader's language, from its `step_evidence`."""
    return _(DECLARED[kind].wording[evidence["case"]].next_step, **evidence)
