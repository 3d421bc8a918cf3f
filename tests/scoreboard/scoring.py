"""From a trial's verdicts to right or wrong."""

import re
from dataclasses import dataclass, field

#: A verdict is on time until this long after its rule's hold.
GRACE_S = 5
TARGET = 0.95
#: A trial is disturbed if other work took this many CPUs meanwhile.
DISTURBED = 0.25

RIGHT, WRONG_KIND, WRONG_CULPRIT, MISSED = "right", "wrong kind", "wrong culprit", "missed"
QUIET, ALARM = "quiet", "false alarm"
#: The case failed, not the agent.
VOID = "void"


@dataclass
class Result:
    case: str
    variant: str
    outcome: str = VOID
    #: From the fault's start to its verdict.
    seconds: float | None = None
    #: The verdicts that decided it.
    verdicts: list = field(default_factory=list)
    note: str = ""
    #: CPUs that the machine's other work took.
    load: float = 0
    #: The workload's own figure, before and after the next step is followed.
    before: float | None = None
    after: float | None = None


def telling(case, verdicts):
    """Those that count: alarms, and the case's own kind at any level."""
    return [v for v in verdicts if v["kind"] not in case.after and (v["level"] != "ok" or _is_own(case, v))]


def _is_own(case, verdict):
    return verdict["kind"] == case.kind == "time_budget"  # which is `ok` unless another fault is behind it


def first(case, verdicts):
    """The first verdict. Of several in one tick, a reader is sent to the cause, and any other is wrong."""
    told = telling(case, verdicts)
    together = [v for v in told if v["time"] - told[0]["time"] < 0.5]
    causes = [v for v in together if v.get("caused_by") in (None, *case.after)] or together
    return min(causes, key=lambda v: (_is_about(case, v), v["time"]), default=None)


def _is_about(case, verdict):
    return verdict["kind"] == case.kind and verdict["service"] != "neighbour"


def judge_fault(case, culprit, verdicts):
    if not (verdict := first(case, verdicts)):
        return MISSED
    if not _is_about(case, verdict):
        return WRONG_KIND
    names = verdict.get("culprit") or [""]
    right = re.match(rf"(?:{culprit})(?!\w)", names[0]) and not any("neighbour" in name for name in names)
    return RIGHT if right else WRONG_CULPRIT


def judge_healthy(case, verdicts):
    if telling(case, verdicts):
        return ALARM
    return QUIET if not case.state or case.state in {v["kind"] for v in verdicts} else MISSED


def on_time(case, result):
    return result.outcome == RIGHT and result.seconds <= case.hold + GRACE_S


def helped(case, result):
    """Whether the next step, if it was followed, made the workload a tenth better."""
    if result.after is None:
        return True
    smaller, larger = (result.before, result.after)[:: -1 if case.step.unit.startswith("ms") else 1]
    return larger > 1.1 * smaller


def passes(pairs):
    """Whether these cases and their results meet the target. Those on stand-ins must meet it apart."""
    faults = [(case, result) for case, result in pairs if case.kind]
    groups = ([on_time(*pair) for pair in faults if pair[0].stand_in == kind] for kind in (False, True))
    return (
        all(result.outcome == QUIET for case, result in pairs if not case.kind)
        and all(result.outcome != VOID and helped(case, result) for case, result in faults)
        and all(sum(group) >= TARGET * len(group) for group in groups)
    )
