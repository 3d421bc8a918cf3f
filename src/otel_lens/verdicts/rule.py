"""What a rule is: a function from a window to findings, with its limits and its wording."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_lens.model import Attributes, Level, Owner, SpanRef, Tally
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
    #: Who is affected, where the tallies do not say.
    owner: Owner | None = None
    #: The span that it judges, and an instant inside that span.
    parent: SpanRef | None = None
    time_ns: int | None = None
    #: The kind of a deeper fault, where the rule knows it itself.
    caused_by: str | None = None
    #: Which findings of the kinds that its rule `explains` it causes. Without it, those of its workload.
    causes: Callable[["Finding"], bool] | None = None


class Limits(NamedTuple):
    """A rule's thresholds as the user set them. Durations are nanoseconds."""

    caution: float
    warning: float

    def level(self, value: float) -> Level | None:
        return "warning" if value >= self.warning else "caution" if value >= self.caution else None


class Wording(NamedTuple):
    """Templates over `culprit` and the evidence. `otel_lens.lang` lists the formats."""

    summary: str
    next_step: str


Find = Callable[[Window, Limits], Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    kind: str
    probe: str
    reads: tuple[str | type, ...]
    measure: str
    caution: str | float | None
    warning: str | float | None
    wording: Mapping[str, Wording]
    whole_life: bool
    hold_s: float
    close_s: float
    explains: tuple[str, ...]
    each: bool
    find: Find

    @property
    def depth(self) -> int:
        """More than that of any rule that it explains."""
        return max((DECLARED[kind].depth + 1 for kind in self.explains if kind in DECLARED), default=0)

    def settings(self) -> Iterator[Setting]:
        key = f"verdicts.{self.kind}"
        for level, default in (("caution", self.caution), ("warning", self.warning)):
            if default is not None:
                parse = duration if isinstance(default, str) else number
                yield Setting(f"{key}.{level}", parse, default, f"{self.measure} for a {level}.")
        yield Setting(f"{key}.enabled", boolean, True, f"Whether `{self.kind}` is judged.")

    def limits(self, settings: Settings) -> Limits:
        caution, warning = (settings.get(f"verdicts.{self.kind}.{level}") for level in ("caution", "warning"))
        warning = math.inf if warning is None else warning
        # Someone who raises only `caution` wants quiet beneath it.
        return Limits(warning, warning) if caution is None else Limits(caution, max(caution, warning))


#: The rules of the modules imported so far. `catalog.RULES` is this once it is complete.
DECLARED: dict[str, Rule] = {}


def rule(
    kind: str,
    *,
    probe: str,
    reads: tuple[str | type, ...],
    wording: Mapping[str, Wording],
    measure: str = "",
    caution: str | float | None = None,
    warning: str | float | None = None,
    whole_life: bool = True,
    hold_s: float = 3,
    close_s: float = 60,
    explains: tuple[str, ...] = (),
    each: bool = False,
) -> Callable[[Find], Find]:
    """Declares a rule. It runs while the window holds any of `reads`, which are events and types of fact.

    `caution` and `warning` are the default limits on `measure`: numbers, or durations such as "10ms".
    A rule that counts events "within 10 s" sets `whole_life=False`, as a life's count would mean nothing.
    An incident opens once its condition has held for `hold_s`, and closes after `close_s` without it.
    A fault of the kinds in `explains` is `caused_by` this rule's, if there is one in its workload.
    With `each`, the rule sees the newest batch alone, and each finding is told at once, with no incident.
    """

    def declare(find: Find) -> Find:
        DECLARED[kind] = Rule(
            kind,
            probe,
            reads,
            measure,
            caution,
            warning,
            wording,
            whole_life,
            hold_s,
            close_s,
            explains,
            each,
            find,
        )
        return find

    return declare
