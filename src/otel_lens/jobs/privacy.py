"""A job's spans and verdicts as its owner may see them: a neighbour is blamed, but never named."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

from otel_lens.model import Interval, Owner, Value, Verdict, Workload
from otel_lens.semconv.cpu import HOLDER
from otel_lens.verdicts.wording import CLOSED, word

HIDDEN = "[another workload]"

#: The kinds whose culprits, and the evidence whose values, are processes or workloads that may be anyone's.
_BLAME_OTHERS = ("cpu_wait", "vm_cpu_wait", "disk_slow", "crash", "crash_loop", "oom_kill", "vm_down")
_NAME_OTHERS = ("issuers", "sender", "trigger")
#: Before the evidence that a time budget repeats from a deeper fault.
_OF_FAULT = "fault_"
_PID = re.compile(r"\bpid (\d{1,10})\)$")
_MOST_KNOWN = 1024


class Privacy:
    def __init__(self, in_job: Callable[[Workload], bool]) -> None:
        #: Names cannot tell that: two jobs may give themselves the same.
        self._in_job = in_job
        #: The kinds whose latest verdict rested on others' events too. A time budget repeats its next step.
        self._shared: set[Value | None] = set()
        #: The job's latest pids and names. One that is forgotten is hidden as well.
        self._own: OrderedDict[int | str | None, None] = OrderedDict()

    def know(self, owner: Owner) -> None:
        for known in owner.pid, owner.workload.name:
            self._own[known] = None
            self._own.move_to_end(known)
        while len(self._own) > _MOST_KNOWN:
            self._own.popitem(last=False)

    @staticmethod
    def span(interval: Interval) -> Interval:
        if HOLDER not in interval.attributes:
            return interval
        return replace(interval, attributes={k: v for k, v in interval.attributes.items() if k != HOLDER})

    def verdict(self, verdict: Verdict, lang: str) -> Verdict | None:
        """None if it rests on others' events too, whose peers and files it may then name."""
        self.know(verdict.owner)
        self._shared.discard(verdict.kind)
        if not all(map(self._in_job, verdict.workloads)):
            self._shared.add(verdict.kind)
        if self._shared & {verdict.kind, verdict.evidence.get("fault")}:
            return None
        affected = verdict.evidence.get("affected")
        if not (affected and isinstance(affected, tuple) and all(map(self._is_own, affected))):
            return None
        given = {**verdict.evidence, "culprit": () if verdict.case == CLOSED else verdict.culprit}
        evidence = {key: self._shown(key, value, verdict) for key, value in given.items()}
        culprit = evidence.pop("culprit")
        assert isinstance(culprit, tuple)
        summary, next_step = word(verdict.kind, verdict.case, culprit, evidence, lang)
        return replace(verdict, summary=summary, next_step=next_step, culprit=culprit, evidence=evidence)

    def _shown(self, key: str, value: Value, verdict: Verdict) -> Value:
        prefix = _OF_FAULT if key.startswith(_OF_FAULT) else ""
        kind, key = verdict.evidence.get("fault") if prefix else verdict.kind, key.removeprefix(prefix)
        anyones = key in _NAME_OTHERS or (key == "culprit" and kind in _BLAME_OTHERS)

        def shown(name: str) -> str:
            names_someone = _PID.search(name) or (anyones and name != verdict.evidence.get(f"{prefix}device"))
            return HIDDEN if names_someone and not self._is_own(name) else name

        if isinstance(value, tuple):
            return tuple(dict.fromkeys(map(shown, value)))
        return shown(value) if isinstance(value, str) else value

    def _is_own(self, name: str) -> bool:
        return (int(pid[1]) if (pid := _PID.search(name)) else name) in self._own
