"""Verdicts as a reader wants them: one entry an incident, the worst first, causes before their effects."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from otel_lens.model import Level, Verdict
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv.time_budget import TIME_BUDGET

KEPT_OF_A_LEVEL = 1000


@dataclass(slots=True)
class Finding:
    worst: Verdict
    began_ns: int
    #: How often a verdict outside any incident was given.
    times: int = 0
    closed_ns: int | None = None


def _weight(verdict: Verdict) -> tuple[bool, int, float, int]:
    duration = verdict.evidence.get("duration")
    slowness = duration if verdict.kind == TIME_BUDGET and isinstance(duration, float) else 0
    return verdict.incident_state != "closed", SEVERITY[verdict.level], slowness, verdict.time_ns


def _topic(verdict: Verdict) -> Hashable:
    return verdict.kind, verdict.owner.workload, verdict.culprit[:1], verdict.evidence.get("cause")


class Findings:
    def __init__(self) -> None:
        self._kept: dict[Hashable, Finding] = {}
        self._kept_by_level: Counter[Level] = Counter()
        #: Verdicts that came after their level was full.
        self.passed_over: Counter[Level] = Counter()

    def add(self, verdict: Verdict) -> None:
        culprit = (
            () if verdict.kind == TIME_BUDGET else verdict.culprit
        )  # the slowest span stands for its cause
        key = verdict.incident_id or (verdict.kind, verdict.owner.workload, verdict.case, culprit)
        finding = self._kept.get(key)
        if not finding:
            if self._kept_by_level[verdict.level] >= KEPT_OF_A_LEVEL:
                self.passed_over[verdict.level] += verdict.incident_state != "closed"
                return
            self._kept_by_level[verdict.level] += 1
            finding = self._kept[key] = Finding(verdict, verdict.time_ns)
        finding.worst = max(verdict, finding.worst, key=_weight)
        finding.began_ns = min(finding.began_ns, verdict.time_ns)
        finding.times += not verdict.incident_id
        if verdict.incident_state == "closed":
            finding.closed_ns = verdict.time_ns

    def in_order(self) -> list[Finding]:
        faults = {_topic(finding.worst) for finding in self._kept.values() if finding.worst.level != "ok"}
        waiting = sorted(
            # Beside a fault, word that the same thing was normal at another time would only confuse.
            (f for f in self._kept.values() if f.worst.level != "ok" or _topic(f.worst) not in faults),
            key=lambda f: (-SEVERITY[f.worst.level], f.began_ns, f.worst.kind, f.worst.summary),
        )
        ordered: list[Finding] = []
        while waiting:
            chain = [waiting.pop(0)]
            while (position := self._cause(chain[-1].worst, waiting, ordered)) is not None:
                chain.append(waiting.pop(position))
            ordered += reversed(chain)
        return ordered

    @staticmethod
    def _cause(effect: Verdict, waiting: list[Finding], shown: list[Finding]) -> int | None:
        """Where its cause waits: the one in the same workload, else any, unless one is already shown."""
        if not effect.caused_by:
            return None
        causes = [n for n, finding in enumerate(waiting) if finding.worst.kind == effect.caused_by]
        for position in causes:
            if waiting[position].worst.owner.workload == effect.owner.workload:
                return position
        if causes and not any(finding.worst.kind == effect.caused_by for finding in shown):
            return causes[0]
        return None
