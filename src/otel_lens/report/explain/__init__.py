"""What a kind of verdict means, its rule, and what to try.

The TOML files here hold only what the code does not say. The one-line meaning is the kind's in `semconv`, the
measure and timing are its rule's, the limits are the settings', and what to try are its verdicts' next steps.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from otel_lens import config
from otel_lens.lang import Translator, parsed, read_toml
from otel_lens.model import Level
from otel_lens.model.settings import Settings, duration
from otel_lens.semconv import VERDICT_KINDS
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.rule import Rule

_MOST_CASES_NAMED = 3


@dataclass(frozen=True)
class Explanation:
    #: In plain words.
    means: str
    #: What the rule asks beyond its measure.
    when: str = ""
    #: For a kind that has one level only.
    level: Level | None = None
    at_once: bool = False
    #: Thresholds that are not under `verdicts.<kind>`.
    settings: Sequence[str] = ()
    #: Beside its rule's own.
    other_probes: Sequence[str] = ()


class Entry(NamedTuple):
    #: Empty for a paragraph.
    label: str
    text: str


class Page(NamedTuple):
    summary: str
    means: str
    rule: list[Entry]
    #: Labelled with their cases, unless there is one step for all.
    steps: list[Entry]


@functools.cache
def explanations() -> dict[str, Explanation]:
    return {
        kind: Explanation(**fields)
        for kind, fields in read_toml(sorted(Path(__file__).parent.glob("*.toml"))).items()
    }


def summaries(_: Translator) -> dict[str, str]:
    return {kind: _(VERDICT_KINDS[kind].doc) for kind in sorted(RULES)}


def explain(kind: str, settings: Settings, _: Translator) -> Page:
    rule, told = RULES[kind], explanations()[kind]
    entries = [*_figures(rule, told, settings, _), *(Entry("", text) for text in _terms(rule, told, _))]
    if not settings[f"verdicts.{kind}.enabled"]:
        entries.insert(0, Entry("", _("It is turned off by `{key}`.", key=f"verdicts.{kind}.enabled")))
    return Page(summaries(_)[kind], _(told.means), entries, _steps(rule, _))


def _exactly(key: str, value: float, _: Translator) -> str:
    """A setting and its name. A verdict rounds its figures, but a limit must be the one that was set."""
    if config.SETTINGS[key].parse is not duration:
        return f"{value:,.12g} ({key})"
    if value < 1e9:
        return f"{value / 1e6:.12g} ms ({key})"
    return _("{number} s", number=f"{value / 1e9:,.12g}") + f" ({key})"


def _as_written(keys: Mapping[str, object]) -> str:
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())


def _figures(rule: Rule, told: Explanation, settings: Settings, _: Translator) -> Iterator[Entry]:
    if rule.measure:
        yield Entry(_("Measure"), _(rule.measure))
    limits = rule.limits(settings)._asdict()
    for level, label in (("caution", _("Caution")), ("warning", _("Warning"))):
        if (key := f"verdicts.{rule.kind}.{level}") in config.SETTINGS:
            yield Entry(label, _exactly(key, limits[level], _))
    for override in settings["overrides"]:
        prefix = f"verdicts.{rule.kind}."
        if own := {k.removeprefix(prefix): v for k, v in override.written.items() if k.startswith(prefix)}:
            where = {key: pattern.written for key, pattern in override.where.items()}
            yield Entry(_("Override"), _("{own} for {where}", own=_as_written(own), where=_as_written(where)))
    for key in told.settings:
        yield Entry(_("From"), _exactly(key, settings[key], _))
    if told.level:
        yield Entry(_("Level"), told.level)
    for probe in (rule.probe, *told.other_probes):
        loaded = probe in settings["probes"]
        yield Entry(_("Probe"), probe if loaded else _("{name} (off: add `--probes +{name}`)", name=probe))
    if rule.explains:
        yield Entry(_("Can cause"), _(", ").join(rule.explains))


def _terms(rule: Rule, told: Explanation, _: Translator) -> Iterator[str]:
    if rule.each:
        yield _("It is told at once, and opens no incident.")
    elif told.level == "ok":
        yield _("It is told once it has lasted {hold:time}, and opens no incident.", hold=rule.hold_s)
    elif told.at_once:
        yield _("An incident opens at once, and closes after {close:time} without it.", close=rule.close_s)
    else:
        yield _(
            "An incident opens once it has lasted {hold:time}, and closes after {close:time} without it.",
            hold=rule.hold_s,
            close=rule.close_s,
        )
    if told.when:
        yield _(told.when)


def _steps(rule: Rule, _: Translator) -> list[Entry]:
    by_step: dict[str, list[str]] = {}
    for case, wording in rule.wording.items():
        cases = by_step.setdefault(_unfilled(_(wording.next_step)), [])
        if not any(case.startswith(f"{shorter}_") for shorter in cases):
            cases.append(case)
    return [Entry(_named(cases) if len(by_step) > 1 else "", step) for step, cases in by_step.items()]


def _named(cases: list[str]) -> str:
    return ", ".join(cases[:_MOST_CASES_NAMED]) + (", ..." if cases[_MOST_CASES_NAMED:] else "")


def _unfilled(template: str) -> str:
    return "".join(literal + (f"<{name}>" if name else "") for literal, name, _spec in parsed(template))
