"""Keeps an exception in one part of the agent from ending the others."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from otel_lens.model.errors import LensError
from otel_lens.model.observations import Drop

log = logging.getLogger(__name__)

#: While this variable is set, no exception is caught. The tests set it, so that the guard hides no bug.
FAIL_FAST = "LENS_FAIL_FAST"
#: A part is turned off when one of its steps has failed this often and this long, with no success between.
#: The time exceeds the rules' window, so that a single odd event cannot turn a rule off.
OFF_AFTER_FAILURES = 3
OFF_AFTER_S = 30.0

Result = TypeVar("Result")


class Part(NamedTuple):
    """Something that can fail by itself. The agent cannot do without a `core` part, so none is turned off."""

    kind: Literal["probe", "rule", "output", "core"]
    name: str
    #: The probe under whose name its failures are counted.
    probe: str = "agent"

    @classmethod
    def of_probe(cls, name: str) -> "Part":
        return cls("probe", name, name)

    def __str__(self) -> str:
        return f"{self.name} {self.kind}" if self.kind in ("probe", "rule") else self.name


class Failures(NamedTuple):
    """How often a part has failed, and the class of its latest exception."""

    times: int
    #: Not the message, which may quote a workload.
    error: str


def unexpected(part: Part, error: Exception) -> LensError:
    """Returns what users are told of a part that a bug has put out of action."""
    return LensError(
        f"The {part} failed with {type(error).__name__}",
        "Start otel-lens again, and report the traceback in its log as a bug",
    )


class Guard:
    """Runs the steps of the agent's parts, counts their exceptions, and turns off a part that keeps failing.

    Any thread may use it.
    """

    def __init__(self) -> None:
        #: The parts that are no longer run, each with the reason.
        self.off: dict[Part, LensError] = {}
        self.failures: dict[Part, Failures] = {}
        self._fail_fast = bool(os.environ.get(FAIL_FAST))
        #: For each step whose latest run failed: how many have in a row, and since when.
        self._streaks: dict[tuple[Part, object], tuple[int, float]] = {}
        self._uncounted: Counter[Part] = Counter()
        self._lock = threading.Lock()

    def run(self, part: Part, step: Callable[..., Result], *arguments: Any) -> Result | None:
        """Returns `step(*arguments)`, or None if that raises or the part is off.

        `step` must be equal from call to call, as a method is and a new lambda is not.
        """
        if self.off and part in self.off:
            return None
        try:
            result = step(*arguments)
        except Exception as error:
            self.note(part, step, error)
            return None
        if self._streaks:
            self._streaks.pop((part, step), None)
        return result

    def note(self, part: Part, step: object, error: Exception) -> None:
        """Counts an exception. The part's first is logged with its traceback, then its 10th, 100th, etc."""
        if self._fail_fast:
            raise error
        now = time.monotonic()
        with self._lock:
            times = self.failures[part].times + 1 if part in self.failures else 1
            self.failures[part] = Failures(times, type(error).__name__)
            self._uncounted[part] += 1
            earlier, since = self._streaks.get((part, step), (0, now))
            self._streaks[part, step] = earlier + 1, since
        if part.kind != "core" and earlier + 1 >= OFF_AFTER_FAILURES and now - since >= OFF_AFTER_S:
            self.off[part] = unexpected(part, error)
            log.error("The %s keeps failing, and is off until a restart.", part, exc_info=error)
        elif str(times).rstrip("0") == "1":
            log.error("The %s failed (%d so far). The rest goes on.", part, times, exc_info=error)

    def take_drops(self) -> list[Drop]:
        """Returns the failures since the last call. Those of probes and the core may leave totals short."""
        with self._lock:
            drops = [
                Drop(part.probe, f"{part.kind}_failed", count, lossy=part.kind in ("probe", "core"))
                for part, count in self._uncounted.items()
            ]
            self._uncounted.clear()
        return drops
