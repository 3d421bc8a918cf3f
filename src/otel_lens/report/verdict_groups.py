"""Groups verdicts so that an incident or a repeated verdict is shown once, and orders the groups."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from otel_lens.model import Level, Verdict
from otel_lens.model.verdict import SEVERITY
from otel_lens.report import catalog

KEPT_PER_LEVEL = 1000


@dataclass(slots=True)
class VerdictGroup:
    """The verdicts of one incident, or the repeats of one verdict that belongs to no incident."""

    #: The verdict that is shown for the group.
    worst: Verdict
    began_ns: int
    #: How many verdicts the group holds. It stays 0 for an incident.
    times: int = 0
    closed_ns: int | None = None


def _importance(verdict: Verdict) -> tuple[bool, int, float, int]:
    """Returns the sort key that picks the verdict to show for a group.

    Any verdict beats the one that closes an incident. After that the most severe wins, then the one on the
    slowest span, then the latest.
    """
    duration_key = catalog.span_verdicts().get(verdict.kind)
    duration = verdict.evidence.get(duration_key) if duration_key else None
    slowness = duration if isinstance(duration, float) else 0
    return verdict.incident_state != "closed", SEVERITY[verdict.level], slowness, verdict.time_ns


def _topic(verdict: Verdict) -> Hashable:
    """Returns what a verdict is about, so that verdicts of different levels on one thing can be matched."""
    return verdict.kind, verdict.owner.workload, verdict.culprit[:1], verdict.evidence.get("cause")


class VerdictGroups:
    """Collects verdicts into a bounded number of groups."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, VerdictGroup] = {}
        self._kept_by_level: Counter[Level] = Counter()
        #: How many verdicts of each level were left out, because `KEPT_PER_LEVEL` groups had that level.
        self.overflow: Counter[Level] = Counter()

    def add(self, verdict: Verdict) -> None:
        # Verdicts on spans are grouped whatever their culprits, so the slowest span stands for its case.
        culprit = () if verdict.kind in catalog.span_verdicts() else verdict.culprit
        key = verdict.incident_id or (verdict.kind, verdict.owner.workload, verdict.case, culprit)
        group = self._kept.get(key)
        if not group:
            if self._kept_by_level[verdict.level] >= KEPT_PER_LEVEL:
                self.overflow[verdict.level] += verdict.incident_state != "closed"
                return
            self._kept_by_level[verdict.level] += 1
            group = self._kept[key] = VerdictGroup(verdict, verdict.time_ns)
        group.worst = max(verdict, group.worst, key=_importance)
        group.began_ns = min(group.began_ns, verdict.time_ns)
        group.times += not verdict.incident_id
        if verdict.incident_state == "closed":
            group.closed_ns = verdict.time_ns

    def in_order(self) -> list[VerdictGroup]:
        """Returns the groups worst first, then oldest first, with each cause just before its effect."""
        faults = {_topic(group.worst) for group in self._kept.values() if group.worst.level != "ok"}
        waiting = sorted(
            # Leave out an `ok` verdict on a topic that also has a fault: the two would seem to disagree.
            (g for g in self._kept.values() if g.worst.level != "ok" or _topic(g.worst) not in faults),
            key=lambda g: (-SEVERITY[g.worst.level], g.began_ns, g.worst.kind, g.worst.summary),
        )
        ordered: list[VerdictGroup] = []
        while waiting:
            chain = [waiting.pop(0)]
            while (position := self._find_cause(chain[-1].worst, waiting, ordered)) is not None:
                chain.append(waiting.pop(position))
            ordered += reversed(chain)
        return ordered

    @staticmethod
    def _find_cause(effect: Verdict, waiting: list[VerdictGroup], shown: list[VerdictGroup]) -> int | None:
        """Returns the index in `waiting` of the group that caused `effect`, or None.

        A cause in the same workload is preferred. One in another workload is taken only if no verdict of that
        kind is in `shown` already.
        """
        if not effect.caused_by:
            return None
        causes = [n for n, group in enumerate(waiting) if group.worst.kind == effect.caused_by]
        for position in causes:
            if waiting[position].worst.owner.workload == effect.owner.workload:
                return position
        if causes and not any(group.worst.kind == effect.caused_by for group in shown):
            return causes[0]
        return None
