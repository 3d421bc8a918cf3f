"""How a case is declared. The modules of `cases` fill the catalogue."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from scoreboard import cases

#: How much of the machine a case needs to itself. With `HOST` the agent watches a whole guest.
LITTLE, ONE_CPU, MACHINE, HOST = "little", "one CPU", "machine", "host"


class Truth(NamedTuple):
    """What a case knows without the agent."""

    #: Matches the first name in a right verdict's culprit, from its start.
    culprit: str
    #: The strength that it reached.
    reached: Callable[[], float]
    #: How well the workload does, to compare with the next step followed.
    result: Callable[[], float] | None = None


class Step(NamedTuple):
    #: The words of the verdict's next step that the case follows, when it is given that verdict.
    words: str
    #: More of it is better, unless it is in `ms`.
    unit: str


@dataclass(frozen=True, kw_only=True)
class Case:
    """`play(stage, strength, advice)` starts a fault and returns its `Truth`.

    A healthy program has no `kind`. Its `play(stage)` returns a function that says whether it did its work.
    """

    name: str
    play: Callable
    kind: str | None = None
    mild: object = None
    severe: object = None
    #: What `reached` must be for the fault to count as caused: the design's limit for a caution.
    least: float = 1
    #: The seconds that the rule waits on purpose, as its page says.
    hold: float = 3
    #: Kinds that the design tells first.
    after: tuple[str, ...] = ()
    step: Step | None = None
    needs: str = LITTLE
    guest: bool = False
    stand_in: bool = False
    #: For a healthy program: the verdict at `ok` that it must get.
    state: str | None = None


_CASES = {}


def fault(kind, **fields):
    return healthy(kind=kind, **fields)


def healthy(needs=None, **fields):
    def declare(play):
        name = play.__name__
        assert name not in _CASES
        _CASES[name] = Case(
            name=name, play=play, needs=needs or (LITTLE if "kind" in fields else MACHINE), **fields
        )
        return play

    return declare


def load():
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    return list(_CASES.values())
