"""Gathers what `otel-lens explain` says about a kind of verdict: its meaning, its rule and what to try.

Each signal's `explain.toml` holds only what the code does not say. The one-line meaning comes from `semconv`,
the measure and timing from the rule, the limits from the settings, and the advice from the rule's next steps.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_lens import signals
from otel_lens.lang import Translator, parsed, read_toml
from otel_lens.model import Level
from otel_lens.model.settings import Setting, Settings, duration
from otel_lens.semconv import VERDICT_KINDS
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.rule import Rule

_MOST_CASES_NAMED = 3


@dataclass(frozen=True)
class Explanation:
    """One kind's table in a signal's `explain.toml`."""

    #: What the verdict means, in plain words.
    means: str
    #: The conditions that the rule checks besides its measure.
    when: str = ""
    #: The level of a kind that has only one.
    level: Level | None = None
    #: Whether an incident opens without waiting for the condition to last.
    at_once: bool = False
    #: The keys of thresholds that are not under `verdicts.<kind>`.
    settings: Sequence[str] = ()


class Entry(NamedTuple):
    """One line of output: a label and its text."""

    #: Empty if the text is a paragraph of its own.
    label: str
    text: str


class KindHelp(NamedTuple):
    """Everything that is printed about one kind, already translated."""

    summary: str
    means: str
    rule: list[Entry]
    #: The next steps, labelled with their cases unless all cases share one step.
    steps: list[Entry]


@functools.cache
def explanations() -> dict[str, Explanation]:
    """Returns every signal's explanations, by kind."""
    return {kind: Explanation(**fields) for kind, fields in read_toml(signals.files("explain.toml")).items()}


def summaries(_: Translator) -> dict[str, str]:
    """Returns the one-line meaning of each kind, in alphabetical order."""
    return {kind: _(VERDICT_KINDS[kind].doc) for kind in sorted(RULES)}


def explain(kind: str, settings: Settings, declared: Mapping[str, Setting], _: Translator) -> KindHelp:
    """Returns one kind's help. `settings` are the values in force, and `declared` their declarations."""
    rule, explanation = RULES[kind], explanations()[kind]
    entries = [
        *_rule_entries(rule, explanation, settings, declared, _),
        *(Entry("", text) for text in _timing(rule, explanation, _)),
    ]
    if not settings[f"verdicts.{kind}.enabled"]:
        entries.insert(0, Entry("", _("It is turned off by `{key}`.", key=f"verdicts.{kind}.enabled")))
    return KindHelp(summaries(_)[kind], _(explanation.means), entries, _steps(rule, _))


def _exact_limit(setting: Setting, value: float, _: Translator) -> str:
    """Formats a limit and its key without rounding, so that it reads as the value that was set."""
    key = setting.key
    if setting.parse is not duration:
        return f"{value:,.12g} ({key})"
    if value < 1e9:
        return f"{value / 1e6:.12g} ms ({key})"
    return _("{number} s", number=f"{value / 1e9:,.12g}") + f" ({key})"


def _as_written(keys: Mapping[str, object]) -> str:
    """Formats settings as they would be written in a config file."""
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())


def _rule_entries(
    rule: Rule, explanation: Explanation, settings: Settings, declared: Mapping[str, Setting], _: Translator
) -> Iterator[Entry]:
    """Yields the labelled lines on a rule: its measure, limits, overrides, probes and effects."""
    if rule.measure:
        yield Entry(_("Measure"), _(rule.measure))
    limits = rule.limits(settings)._asdict()
    for level, label in (("caution", _("Caution")), ("warning", _("Warning"))):
        if (key := f"verdicts.{rule.kind}.{level}") in declared:
            yield Entry(label, _exact_limit(declared[key], limits[level], _))
    for override in settings["overrides"]:
        prefix = f"verdicts.{rule.kind}."
        if own := {k.removeprefix(prefix): v for k, v in override.written.items() if k.startswith(prefix)}:
            where = {key: pattern.written for key, pattern in override.where.items()}
            yield Entry(_("Override"), _("{own} for {where}", own=_as_written(own), where=_as_written(where)))
    for key in explanation.settings:
        yield Entry(_("From"), _exact_limit(declared[key], settings[key], _))
    if explanation.level:
        yield Entry(_("Level"), explanation.level)
    for probe in filter(None, (rule.probe, *rule.other_probes)):
        loaded = probe in settings["probes"]
        yield Entry(_("Probe"), probe if loaded else _("{name} (off: add `--probes +{name}`)", name=probe))
    if effects := rule.effects():
        yield Entry(_("Can cause"), _(", ").join(effects))


def _timing(rule: Rule, explanation: Explanation, _: Translator) -> Iterator[str]:
    """Yields the paragraphs that say when the verdict is given."""
    if rule.per_batch:
        yield _("It is told at once, and opens no incident.")
    elif explanation.level == "ok":
        yield _("It is told once it has lasted {hold:time}, and opens no incident.", hold=rule.hold_s)
    elif explanation.at_once:
        yield _("An incident opens at once, and closes after {close:time} without it.", close=rule.close_s)
    else:
        yield _(
            "An incident opens once it has lasted {hold:time}, and closes after {close:time} without it.",
            hold=rule.hold_s,
            close=rule.close_s,
        )
    if explanation.when:
        yield _(explanation.when)


def _steps(rule: Rule, _: Translator) -> list[Entry]:
    """Returns each distinct next step once, with the cases that use it."""
    by_step: dict[str, list[str]] = {}
    for case, wording in rule.wording.items():
        cases = by_step.setdefault(_unfilled(_(wording.next_step)), [])
        if not any(case.startswith(f"{shorter}_") for shorter in cases):
            cases.append(case)
    return [Entry(_case_list(cases) if len(by_step) > 1 else "", step) for step, cases in by_step.items()]


def _case_list(cases: list[str]) -> str:
    return ", ".join(cases[:_MOST_CASES_NAMED]) + (", ..." if cases[_MOST_CASES_NAMED:] else "")


def _unfilled(template: str) -> str:
    """Returns a template with each placeholder written as `<name>`."""
    return "".join(literal + (f"<{name}>" if name else "") for literal, name, _spec in parsed(template))
