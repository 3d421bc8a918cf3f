"""When a finding is news: one rule's incidents, from opening to closing."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from otel_lens.model import IncidentState, Level, Owner, Verdict, Workload
from otel_lens.model.verdict import SEVERITY
from otel_lens.verdicts.rule import Finding, Rule

#: For each kind. Further findings share one incident, which tells of the worst of them.
MOST_INCIDENTS = 100


class Topic(NamedTuple):
    """What an incident is about. What is normal is followed apart, so it never keeps a fault open."""

    workload: Workload | None
    subject: str
    normal: bool


class Found(NamedTuple):
    finding: Finding
    owner: Owner

    @property
    def severity(self) -> int:
        return SEVERITY[self.finding.level]

    def causes(self, other: "Found") -> bool:
        if not (self.severity and other.severity):
            return False
        if self.finding.causes:
            return self.finding.causes(other.finding)
        affected = {self.owner.workload, *(tally.owner.workload for tally in self.finding.tallies)}
        return other.owner.workload in affected


@dataclass(slots=True)
class Incident:
    id: str
    #: Of its last verdict.
    owner: Owner
    last_ns: int
    #: The highest level said so far; None until it opens.
    level: Level | None = None
    culprit: tuple[str, ...] = ()
    #: Its latest verdict.
    told: Verdict | None = None
    #: Since when it has been worse than was said.
    worse_ns: int | None = None


class News(NamedTuple):
    incident: Incident
    state: IncidentState
    #: None on closing.
    finding: Finding | None


class Incidents:
    def __init__(self, rule: Rule) -> None:
        self._kind, self._hold_ns, self._close_ns = rule.kind, rule.hold_s * 1e9, rule.close_s * 1e9
        self.followed: dict[Topic, Incident] = {}

    def topic(self, finding: Finding, owner: Owner) -> Topic:
        """A finding on several workloads continues an incident of any of them, such as when it fades."""
        workloads = (owner.workload, *(tally.owner.workload for tally in finding.tallies))
        topics = [
            Topic(workload, finding.subject, finding.level == "ok") for workload in dict.fromkeys(workloads)
        ]
        return next((topic for topic in topics if topic in self.followed), topics[0])

    def awaits(self, topic: Topic, finding: Finding) -> bool:
        """Whether it is an alarm that would be news, but for its hold."""
        said = self.followed[topic].level if topic in self.followed else None
        room = topic in self.followed or len(self.followed) < MOST_INCIDENTS
        return room and not finding.at_once and SEVERITY[finding.level] > SEVERITY[said or "ok"]

    def advance(self, found: Mapping[Topic, Found], now_ns: int, unix_ns: int) -> Iterator[News]:
        """`now_ns` is the sum of the batches' durations, which cannot step. `unix_ns` only makes ids."""
        present = set()
        for topic, (finding, owner) in sorted(found.items(), key=lambda item: -item[1].severity):
            if topic not in self.followed and len(self.followed) >= MOST_INCIDENTS:
                topic = Topic(None, "", topic.normal)
            if topic in present:
                continue
            present.add(topic)
            if topic not in self.followed:
                seed = ascii((self._kind, owner.workload.instance_id, topic.subject, unix_ns, now_ns))
                identifier = hashlib.blake2b(seed.encode(), digest_size=8).hexdigest()
                self.followed[topic] = Incident(identifier, owner, now_ns)
            if news := _follow(self.followed[topic], finding, owner, now_ns, self._hold_ns):
                yield news
        for topic in [topic for topic in self.followed if topic not in present]:
            incident = self.followed[topic]
            incident.worse_ns = None
            if incident.level is None or now_ns - incident.last_ns >= self._close_ns:
                del self.followed[topic]
                if incident.level not in (None, "ok"):
                    yield News(incident, "closed", None)


def _follow(incident: Incident, finding: Finding, owner: Owner, now_ns: int, hold_ns: float) -> News | None:
    incident.last_ns = now_ns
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
    return News(incident, state, finding)
