"""Runs the rules on each batch, and turns what is news into verdicts."""

from collections.abc import Sequence

from otel_lens.model import Attributes, Batch, Level, Owner, Reading, Tally, Verdict, Workload
from otel_lens.model.settings import Settings
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv.common import INCIDENTS_OPEN, VERDICT_KIND, VERDICT_LEVEL
from otel_lens.verdicts import examples
from otel_lens.verdicts.incidents import MOST_INCIDENTS, Found, Incident, Incidents, Topic
from otel_lens.verdicts.measures import by_workload, count, culprits, heaviest
from otel_lens.verdicts.rule import RULES, Finding, Rule
from otel_lens.verdicts.window import Life, Part, Recent, Window
from otel_lens.verdicts.wording import CLOSED, word

_MOST_REMEMBERED = 4096


class Judge:
    """`agent` owns the verdicts that are no one workload's. With `whole_life`, `finish` has a last word."""

    def __init__(self, settings: Settings, agent: Owner, whole_life: bool) -> None:
        self._agent = agent
        self._rules = [rule for kind, rule in RULES.items() if settings[f"verdicts.{kind}.enabled"]]
        self._limits = {rule.kind: rule.limits(settings) for rule in self._rules}
        self._incidents = {rule.kind: Incidents(rule.kind) for rule in self._rules}
        self._recent = Recent()
        self._life = Life() if whole_life else None
        #: The highest severity told of each kind, workload and subject, for `finish`.
        self._said: dict[tuple[str, Workload | None, str], int] = {}
        self._gauged: set[tuple[Workload, str, Level]] = set()
        self._now_ns = 0
        self._unix_ns = 0

    def observe(self, batch: Batch) -> list[Verdict]:
        self._now_ns += batch.duration_ns
        self._unix_ns = batch.end_ns
        part = Part.of(batch)
        self._recent.add(part)
        if self._life:
            self._life.add(part)
        window = self._recent.window()
        verdicts = []
        for rule in self._rules:
            incidents = self._incidents[rule.kind]
            found = self._find(rule, window)
            if not found and not incidents.followed:
                continue
            for incident, state, finding in incidents.advance(found, self._now_ns, self._unix_ns):
                if finding:
                    verdict = self._tell(rule, finding, incident.owner, window)
                else:
                    verdict = self._close(rule, incident)
                if incident.level != "ok":
                    verdict.incident_id, verdict.incident_state = incident.id, state
                verdicts.append(verdict)
        return verdicts

    def readings(self) -> list[Reading]:
        """Every series with open incidents, and a zero, once, for each that no longer has any."""
        values = dict.fromkeys(self._gauged, 0)
        for kind, incidents in self._incidents.items():
            for incident in incidents.followed.values():
                if incident.level and incident.level != "ok":
                    series = incident.owner.workload, kind, incident.level
                    values[series] = values.get(series, 0) + 1
        self._gauged = {series for series, value in values.items() if value}
        return [
            Reading(INCIDENTS_OPEN, workload, {VERDICT_KIND: kind, VERDICT_LEVEL: level}, value)
            for (workload, kind, level), value in values.items()
        ]

    def finish(self) -> list[Verdict]:
        """What has not been said: what the exit cut short of its hold, then what only a whole life shows."""
        if not self._life:
            return []
        last, life = self._recent.window(), self._life.window()
        verdicts = []
        for rule in self._rules:
            unsaid = []
            for window in (last, life) if rule.whole_life else (last,):
                for topic, found in self._find(rule, window).items():
                    said = self._said.get((rule.kind, topic.workload, topic.subject))
                    # A life is blunter than the windows in it, so it never overrules one.
                    if said is None or (window is last and found.severity > said):
                        unsaid.append(self._tell(rule, found.finding, found.owner, window))
            verdicts += sorted(unsaid, key=lambda verdict: -SEVERITY[verdict.level])[:MOST_INCIDENTS]
        return verdicts

    def _find(self, rule: Rule, window: Window) -> dict[Topic, Found]:
        if window.sources.isdisjoint(rule.reads):
            return {}
        found = {}
        for finding in rule.find(window, self._limits[rule.kind]):
            owner = self._owner(finding.tallies)
            found[self._incidents[rule.kind].topic(finding, owner)] = Found(finding, owner)
        return found

    def _owner(self, tallies: Sequence[Tally]) -> Owner:
        """The one process, else the workload with most of the events, else the agent."""
        if all(tally.owner == tallies[0].owner for tally in tallies):
            return tallies[0].owner
        most = heaviest(tallies, lambda tally: tally.owner.workload)
        return Owner(most[0].owner.workload) if 2 * count(most) > count(tallies) else self._agent

    def _tell(self, rule: Rule, finding: Finding, owner: Owner, window: Window) -> Verdict:
        named = culprits(finding.tallies, by_workload)
        affected = (owner.label,) if owner.pid and owner is not self._agent else named.names
        evidence = {**finding.evidence, "window": window.seconds}
        evidence["affected"] = affected if named.share == 1 else ()
        if lossy := window.lost_any((rule.probe, "agent", *rule.reads)):
            evidence["incomplete"] = True
        verdict = self._verdict(rule, finding.level, owner, finding.case, finding.culprit, evidence)
        verdict.lossy = lossy
        verdict.examples = examples.choose(window.intervals(), finding.tallies)
        if self._life and len(self._said) < _MOST_REMEMBERED:
            key = rule.kind, owner.workload, finding.subject
            self._said[key] = max(SEVERITY[finding.level], self._said.get(key, 0))
        return verdict

    def _close(self, rule: Rule, incident: Incident) -> Verdict:
        evidence: Attributes = {
            "peak": str(incident.level),
            "affected": () if incident.owner is self._agent else (incident.owner.label,),
            "quiet": (self._now_ns - incident.last_ns) / 1e9,
        }
        return self._verdict(rule, "ok", incident.owner, CLOSED, incident.culprit, evidence)

    def _verdict(
        self,
        rule: Rule,
        level: Level,
        owner: Owner,
        case: str,
        culprit: tuple[str, ...],
        evidence: Attributes,
    ) -> Verdict:
        summary, next_step = word(rule.kind, case, culprit, evidence)
        return Verdict(rule.kind, level, owner, self._unix_ns, summary, next_step, case, culprit, evidence)
