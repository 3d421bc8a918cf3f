"""What a rule is: a function from a window to findings, with its limits and its wording."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_lens.model import Attributes, Level, Tally
from otel_lens.model.settings import Setting, Settings, boolean, duration, number
from otel_lens.verdicts.window import Window


@dataclass(frozen=True, slots=True)
class Finding:
    """A condition that holds now. The judge decides whether it is news."""

    level: Level
    #: Which of the rule's wordings fits.
    case: str
    culprit: tuple[str, ...]
    #: Durations are seconds and sizes bytes. The judge adds `affected` and `window`.
    evidence: Attributes
    #: The events that it is about. They decide who is affected, and which spans are examples.
    tallies: Sequence[Tally]
    #: Tells apart one workload's incidents of one kind, such as by device.
    subject: str = ""
    #: Speak now, without waiting for the condition to last.
    at_once: bool = False


class Limits(NamedTuple):
    """A rule's thresholds as the user set them. Durations are nanoseconds."""

    caution: float
    warning: float

    def level(self, value: float) -> Level | None:
        return "warning" if value >= self.warning else "caution" if value >= self.caution else None


class Wording(NamedTuple):
    """Templates over `culprit` and the evidence. `wording.py` lists the formats."""

    summary: str
    next_step: str


Find = Callable[[Window, Limits], Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    kind: str
    probe: str
    reads: tuple[str | type, ...]
    measure: str
    caution: str | float
    warning: str | float
    wording: Mapping[str, Wording]
    whole_life: bool
    find: Find

    def settings(self) -> tuple[Setting, ...]:
        key = f"verdicts.{self.kind}"
        parse = duration if isinstance(self.caution, str) else number
        return (
            Setting(f"{key}.caution", parse, self.caution, f"{self.measure} for a caution."),
            Setting(f"{key}.warning", parse, self.warning, f"{self.measure} for a warning."),
            Setting(f"{key}.enabled", boolean, True, f"Whether `{self.kind}` is judged."),
        )

    def limits(self, settings: Settings) -> Limits:
        caution, warning = (settings[f"verdicts.{self.kind}.{level}"] for level in ("caution", "warning"))
        # Someone who raises only `caution` wants quiet beneath it.
        return Limits(caution, max(caution, warning))


RULES: dict[str, Rule] = {}


def rule(
    kind: str,
    *,
    probe: str,
    reads: tuple[str | type, ...],
    measure: str,
    caution: str | float,
    warning: str | float,
    wording: Mapping[str, Wording],
    whole_life: bool = True,
) -> Callable[[Find], Find]:
    """Declares a rule. It runs while the window holds any of `reads`, which are signals and types of fact.

    `caution` and `warning` are the default limits on `measure`: numbers, or durations such as "10ms".
    A rule that counts events "within 10 s" sets `whole_life=False`, as a life's count would mean nothing.
    """

    def declare(find: Find) -> Find:
        RULES[kind] = Rule(kind, probe, reads, measure, caution, warning, wording, whole_life, find)
        return find

    return declare
