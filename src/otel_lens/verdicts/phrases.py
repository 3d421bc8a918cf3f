"""What a rule may add to its templates: words made from its evidence, and another verdict's next step."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_lens.lang import Translator, placeholders
from otel_lens.model import Value, Verdict
from otel_lens.verdicts.rule import DECLARED

#: From the evidence and `culprit` to further values for the templates.
Phrases = Callable[[Mapping[str, Any], Translator], Mapping[str, object]]
PHRASES: dict[str, Phrases] = {}


def phrases(kind: str) -> Callable[[Phrases], Phrases]:
    """Declares how names in a kind's evidence become words, where a case for each would be too many."""

    def declare(function: Phrases) -> Phrases:
        PHRASES[kind] = function
        return function

    return declare


def step_evidence(verdict: Verdict) -> dict[str, Value]:
    """All that `quoted_step` needs, for another verdict that repeats this one's next step."""
    values = {**verdict.evidence, "culprit": verdict.culprit}
    taken = placeholders(DECLARED[verdict.kind].wording[verdict.case].next_step)
    return {"case": verdict.case, **{name: value for name, value in values.items() if name in taken}}


def quoted_step(kind: str, evidence: Mapping[str, Any], _: Translator) -> str:
    return _(DECLARED[kind].wording[evidence["case"]].next_step, **evidence)
