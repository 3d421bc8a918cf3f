"""Finds the overrides that can never apply to a rule that they name."""

import re
from collections.abc import Iterator, Sequence

from otel_lens.model import LensError
from otel_lens.model.override import Override
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.rule import Rule


def idle_overrides(overrides: Sequence[Override], file: str) -> Iterator[LensError]:
    """Yields an error for each override and rule that can never meet."""
    for position, override in enumerate(overrides, 1):
        for kind in _kinds(override):
            if why := _mismatch(override, RULES[kind]) or _hidden(overrides, position, kind):
                cause, remedy = why
                yield LensError(f"{file}: override {position} never applies to `{kind}`, {cause}", remedy)


def _kinds(override: Override) -> list[str]:
    return list(dict.fromkeys(key.split(".")[1] for key in override.settings))


def _mismatch(override: Override, rule: Rule) -> tuple[str, str] | None:
    """Returns the cause and the remedy if the rule has nothing that one of the selectors could match."""
    for key, pattern in override.where.items():
        if key not in rule.selectors():
            others = " or ".join(f"`{one}`" for one in rule.selectors())
            return f"which has no `{key}`", f"Choose it by {others}, in an override of its own"
        form = rule.name_form
        if form and key != "workload" and not any(re.fullmatch(form.regex, one) for one in pattern.written):
            return f"which knows {form.described}", f"Write `{key}` in that form"
    return None


def _hidden(overrides: Sequence[Override], position: int, kind: str) -> tuple[str, str] | None:
    """Returns the cause and the remedy if a later override names the rule wherever this one does."""
    where = overrides[position - 1].where
    for number, later in enumerate(overrides[position:], position + 1):
        if kind in _kinds(later) and all(
            key in where and set(where[key].written) <= set(pattern.written)
            for key, pattern in later.where.items()
        ):
            return f"as override {number} matches all that it does, and the last decides", "Join or swap them"
    return None
