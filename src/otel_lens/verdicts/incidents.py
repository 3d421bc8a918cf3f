"""Tracks one rule's incidents from opening to closing, so that a lasting fault is reported only once."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_lens.model import IncidentState, Level, Owner, Verdict, Workload
from otel_lens.model.culprits import Name
from otel_lens.model.verdict import SEVERITY
from otel_lens.verdicts.rule import Finding, Rule
from otel_lens.verdicts.window import WINDOW_NS, Window

#: The limit for each kind. Further findings share one more incident, which reports the worst of them.
MOST_INCIDENTS = 100
#: Past the first number, a cgroup that already has the second gets no more, so that others still can.
_OPEN_TO_ALL, _SMALL_SHARE = 75, 5
_MOST_EXCUSES = 64
_FULL_WINDOW_NS = WINDOW_NS // 10**9 * 10**9


class IncidentKey(NamedTuple):
    """What an incident is about."""

    workload: Workload | None
    subject: str
    #: Findings at level `ok` are tracked separately, so that they never keep a fault's incident open.
    normal: bool


class OwnedFinding(NamedTuple):
    """A finding, with the owner that its verdict would have."""

    finding: Finding
    owner: Owner

    @property
    def severity(self) -> int:
        return SEVERITY[self.finding.level]

    def causes(self, other: "OwnedFinding") -> bool:
        """Returns whether this fault causes another, whose kind its rule is known to explain."""
        if not (self.severity and other.severity):
            return False
        if self.finding.causes:
            return self.finding.causes(other.finding)
        affected = {self.owner.workload, *(tally.owner.workload for tally in self.finding.tallies)}
        return other.owner.workload in affected


@dataclass(slots=True)
class Incident:
    """A condition that is being tracked. It exists from the first finding, before it opens."""

    id: str
    #: The owner of its latest verdict.
    owner: Owner
    #: When the condition was last found.
    last_ns: int
    #: The highest level reported so far; None until it opens.
    level: Level | None = None
    culprit: tuple[Name, ...] = ()
    #: Its latest verdict.
    verdict: Verdict | None = None
    #: Since when the condition has been worse than `level`.
    worse_ns: int | None = None
    #: The excuses of its findings that have not been seen yet, or None if any finding had none.
    awaited: set[Hashable] | None = field(default_factory=set)
    #: Two lower bounds of the seconds that it has cost: the most in one window, and all windows' together.
    worst_cost_s: float = 0
    summed_cost_s: float = 0
    #: How much of its cost has been exported.
    exported_cost_s: float = 0

    def add_cost(self, cost_s: float, tick_ns: int) -> None:
        """Counts one window's cost. An event stays in the window for many ticks, so each counts its share."""
        self.worst_cost_s = max(self.worst_cost_s, cost_s)
        self.summed_cost_s += cost_s * min(tick_ns / _FULL_WINDOW_NS, 1)

    def take_cost(self) -> float:
        """Returns the seconds that it has cost since the last call."""
        before, self.exported_cost_s = self.exported_cost_s, max(self.worst_cost_s, self.summed_cost_s)
        return self.exported_cost_s - before

    @property
    def excused(self) -> bool:
        return self.awaited == set()


class Transition(NamedTuple):
    """A change in an incident's state, which becomes a verdict."""

    incident: Incident
    state: IncidentState
    #: None when the incident closes.
    finding: Finding | None


class Incidents:
    """The incidents of one rule."""

    def __init__(self, rule: Rule) -> None:
        self._kind, self._hold_ns, self._close_ns = rule.kind, rule.hold_s * 1e9, rule.close_s * 1e9
        self.tracked: dict[IncidentKey, Incident] = {}

    def key_of(self, finding: Finding, owner: Owner) -> IncidentKey:
        """Returns the key of the incident that a finding belongs to.

        A finding on several workloads continues an incident of any of them. Otherwise separate faults that
        fade, and are then judged together, would open one more.
        """
        workloads = (owner.workload, *(tally.owner.workload for tally in finding.tallies))
        normal = finding.level == "ok"
        keys = [IncidentKey(workload, finding.subject, normal) for workload in dict.fromkeys(workloads)]
        return next((key for key in keys if key in self.tracked), keys[0])

    def is_on_hold(self, key: IncidentKey, finding: Finding) -> bool:
        """Returns whether only the rule's hold time keeps a finding from opening or raising an incident."""
        reported = self.tracked[key].level if key in self.tracked else None
        worse = SEVERITY[finding.level] > SEVERITY[reported or "ok"]
        return worse and not finding.at_once and self._has_room(key)

    def _has_room(self, key: IncidentKey) -> bool:
        """Returns whether a key has an incident of its own, or may begin one."""
        if key in self.tracked or len(self.tracked) < _OPEN_TO_ALL:
            return True
        if len(self.tracked) >= MOST_INCIDENTS:
            return False
        tenants = [one.workload and one.workload.tenant for one in self.tracked]
        return tenants.count(key.workload and key.workload.tenant) < _SMALL_SHARE

    def excuse(self, window: Window) -> None:
        """Notes the excuses that have come. `advance` closes an incident that awaits no more."""
        for incident in self.tracked.values():
            for kind in set(map(type, incident.awaited or ())):
                incident.awaited = (incident.awaited or set()).difference(window.facts(kind))

    def advance(
        self, found: Mapping[IncidentKey, OwnedFinding], now_ns: int, unix_ns: int, tick_ns: int
    ) -> Iterator[Transition]:
        """Updates the incidents with this tick's findings, and yields those that open, rise or close.

        `now_ns` is the sum of the batches' durations, so it never jumps. `unix_ns` is only used to make ids.
        """
        present = set()
        for key, (finding, owner) in sorted(found.items(), key=lambda item: -item[1].severity):
            if not self._has_room(key):
                key = IncidentKey(None, "", key.normal)
            if key in present:
                continue
            present.add(key)
            if key not in self.tracked:
                seed = ascii((self._kind, owner.workload.instance_id, key.subject, unix_ns, now_ns))
                identifier = hashlib.blake2b(seed.encode(), digest_size=8).hexdigest()
                self.tracked[key] = Incident(identifier, owner, now_ns)
            self.tracked[key].add_cost(finding.cost_s, tick_ns)
            if transition := _update(self.tracked[key], finding, owner, now_ns, self._hold_ns):
                yield transition
        for key in [key for key in self.tracked if key not in present]:
            incident = self.tracked[key]
            incident.worse_ns = None
            if incident.level is None or incident.excused or now_ns - incident.last_ns >= self._close_ns:
                del self.tracked[key]
                if incident.level not in (None, "ok"):
                    yield Transition(incident, "closed", None)


def _update(
    incident: Incident, finding: Finding, owner: Owner, now_ns: int, hold_ns: float
) -> Transition | None:
    """Notes a finding in its incident. Returns a transition once it has been worse for the hold time."""
    incident.last_ns = now_ns
    if incident.awaited is not None:
        awaited = incident.awaited | finding.excuses
        incident.awaited = awaited if finding.excuses and len(awaited) <= _MOST_EXCUSES else None
    if incident.level and SEVERITY[finding.level] <= SEVERITY[incident.level]:
        incident.worse_ns = None
        return None
    if incident.worse_ns is None:
        incident.worse_ns = now_ns
    if not finding.at_once and now_ns - incident.worse_ns < hold_ns:
        return None
    state: IncidentState = "raised" if incident.level else "opened"
    incident.owner, incident.level, incident.culprit = owner, finding.level, finding.culprit
    incident.worse_ns = None
    return Transition(incident, state, finding)
