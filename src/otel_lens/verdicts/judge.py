"""Runs the rules on each batch, and turns what is news into verdicts."""

from collections import Counter
from dataclasses import replace

from otel_lens.model import Attributes, Batch, Level, Owner, Reading, Verdict, Workload
from otel_lens.model.settings import Settings
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv.common import INCIDENTS_OPEN, VERDICT_KIND, VERDICT_LEVEL
from otel_lens.verdicts import examples
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.incidents import MOST_INCIDENTS, Found, Incident, Incidents, Topic
from otel_lens.verdicts.measures import by_workload, count, culprits, heaviest
from otel_lens.verdicts.rule import Finding, Rule
from otel_lens.verdicts.tuning import Tuning
from otel_lens.verdicts.window import Alarm, Life, Part, Recent, Window
from otel_lens.verdicts.wording import CLOSED, word

_MOST_REMEMBERED = 4096

#: What each rule finds in one window, by its kind.
Findings = dict[str, dict[Topic, Found]]


class Judge:
    """`agent` owns the verdicts that are no one workload's. With `whole_life`, `finish` has a last word."""

    def __init__(self, settings: Settings, agent: Owner, whole_life: bool) -> None:
        self._agent = agent
        self.tune(settings)
        rules = RULES.values()
        #: Effects come before their causes, so that telling an effect can hasten its cause.
        self._rules = sorted((rule for rule in rules if not rule.each), key=lambda rule: rule.depth)
        self._batch_rules = [rule for rule in rules if rule.each]
        self._incidents = {rule.kind: Incidents(rule) for rule in self._rules}
        self._recent = Recent()
        lifelong = {source for rule in self._rules if rule.whole_life for source in rule.reads}
        passing = {source for rule in rules for source in rule.reads} - lifelong
        self._life = Life(passing) if whole_life else None
        #: The highest severity told of each kind, workload and subject, for `finish`.
        self._said: dict[tuple[str, Workload | None, str], int] = {}
        self._gauged: set[Alarm] = set()
        self._now_ns = 0
        self._unix_ns = 0

    def tune(self, settings: Settings) -> None:
        """Open incidents stay, and close in their own time if the new settings no longer find them."""
        self._tunings = {kind: Tuning(rule, settings) for kind, rule in RULES.items()}
        self._lang: str = settings["lang"]

    def observe(self, batch: Batch) -> list[Verdict]:
        self._now_ns += batch.duration_ns
        self._unix_ns = batch.end_ns
        part = Part.of(batch)
        self._recent.add(part)
        if self._life:
            self._life.add(part)
        window = self._recent.window()
        findings = self._find(self._rules, window)
        verdicts = [verdict for rule in self._rules for verdict in self._follow(rule, findings, window)]
        for rule in self._batch_rules:
            if not part.seen.keys().isdisjoint(rule.reads):
                newest = Window([part], self._alarms())
                for found in self._tunings[rule.kind].find(newest, self._owner):
                    verdicts.append(self._tell(rule, found, newest, findings))
        return _causes_first(verdicts)

    def readings(self) -> list[Reading]:
        """Every series with open incidents, and a zero, once, for each that no longer has any."""
        values = Counter(Alarm(*alarm[:3]) for alarm in self._alarms())
        series, self._gauged = self._gauged.union(values), set(values)
        return [
            Reading(
                INCIDENTS_OPEN, one.workload, {VERDICT_KIND: one.kind, VERDICT_LEVEL: one.level}, values[one]
            )
            for one in series
        ]

    def finish(self) -> list[Verdict]:
        """What has not been said: what the exit cut short of its hold, then what only a whole life shows."""
        if not self._life:
            return []
        last, verdicts = self._recent.window(), []
        for window in (last, self._life.window()):
            rules = [rule for rule in self._rules if window is last or rule.whole_life]
            findings = self._find(rules, window)
            for rule in rules:
                unsaid = []
                for topic, found in findings[rule.kind].items():
                    said = self._said.get((rule.kind, topic.workload, topic.subject))
                    # A life is blunter than the windows in it, so it never overrules one.
                    if said is None or (window is last and found.severity > said):
                        unsaid.append(self._tell(rule, found, window, findings))
                verdicts += sorted(unsaid, key=lambda verdict: -SEVERITY[verdict.level])[:MOST_INCIDENTS]
        return _causes_first(verdicts)

    def _alarms(self) -> list[Alarm]:
        return [
            Alarm(kind, incident.level, incident.owner.workload, incident.told)
            for kind, incidents in self._incidents.items()
            for incident in incidents.followed.values()
            if incident.level and incident.level != "ok"
        ]

    def _find(self, rules: list[Rule], window: Window) -> Findings:
        findings: Findings = {rule.kind: {} for rule in rules}
        for rule in rules:
            if not window.sources.isdisjoint(rule.reads):
                for found in self._tunings[rule.kind].find(window, self._owner):
                    topic = self._incidents[rule.kind].topic(*found)
                    rival = findings[rule.kind].get(topic)
                    if not rival or found.severity >= rival.severity:
                        findings[rule.kind][topic] = found
        return findings

    def _follow(self, rule: Rule, findings: Findings, window: Window) -> list[Verdict]:
        incidents, verdicts = self._incidents[rule.kind], []
        if not findings[rule.kind] and not incidents.followed:
            return []
        self._hasten(rule, findings[rule.kind], window)
        for incident, state, finding in incidents.advance(findings[rule.kind], self._now_ns, self._unix_ns):
            if finding:
                verdict = self._tell(rule, Found(finding, incident.owner), window, findings)
                incident.told = verdict
            else:
                verdict = self._close(rule, incident)
            if incident.level != "ok":
                verdict.incident_id, verdict.incident_state = incident.id, state
            verdicts.append(verdict)
        return verdicts

    def _hasten(self, rule: Rule, findings: dict[Topic, Found], window: Window) -> None:
        """A rate takes seconds to fill the window. Those count towards its hold, if each alone shows it."""
        incidents = self._incidents[rule.kind]
        held = {topic for topic, found in findings.items() if incidents.awaits(topic, found.finding)}
        seconds = 0.0
        for tick in reversed(window.ticks()) if held else ():
            shown = not tick.sources.isdisjoint(rule.reads)
            alone = self._tunings[rule.kind].find(tick, self._owner) if shown else ()
            held = {
                topic
                for found in alone
                if (topic := incidents.topic(*found)) in held and found.severity >= findings[topic].severity
            }
            if not held or seconds >= rule.hold_s:
                for topic in held:
                    findings[topic] = Found(
                        replace(findings[topic].finding, at_once=True), findings[topic].owner
                    )
                return
            seconds += tick.duration_s

    def _owner(self, finding: Finding) -> Owner:
        """The one process, else the workload with most of the events, else the agent."""
        if finding.owner or not (tallies := finding.tallies):
            return finding.owner or self._agent
        if all(tally.owner == tallies[0].owner for tally in tallies):
            return tallies[0].owner
        most = heaviest(tallies, lambda tally: tally.owner.workload)
        return Owner(most[0].owner.workload) if 2 * count(most) > count(tallies) else self._agent

    def _tell(self, rule: Rule, found: Found, window: Window, findings: Findings) -> Verdict:
        finding, owner = found
        evidence = {**finding.evidence, "window": window.seconds}
        if finding.owner:
            evidence["affected"] = (owner.label,)
        else:
            named = culprits(finding.tallies, by_workload)
            affected = (owner.label,) if owner.pid and owner is not self._agent else named.names
            evidence["affected"] = affected if named.share == 1 else ()
        if lossy := window.lost_any((rule.probe, "agent", *rule.reads)):
            evidence["incomplete"] = True
        verdict = self._verdict(rule, finding.level, owner, finding.case, finding.culprit, evidence)
        verdict.lossy, verdict.caused_by = lossy, finding.caused_by or _cause(rule, found, findings)
        verdict.parent, verdict.time_ns = finding.parent, finding.time_ns or verdict.time_ns
        verdict.examples = examples.choose(window.intervals(), finding.tallies)
        if not finding.owner:
            verdict.workloads = frozenset(tally.owner.workload for tally in finding.tallies)
        if self._life and not rule.each and len(self._said) < _MOST_REMEMBERED:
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
        summary, next_step = word(rule.kind, case, culprit, evidence, self._lang)
        return Verdict(rule.kind, level, owner, self._unix_ns, summary, next_step, case, culprit, evidence)


def _cause(rule: Rule, effect: Found, findings: Findings) -> str | None:
    """The kind of the deepest finding that explains it, which then does not wait for its own hold."""
    for kind in reversed(findings):
        if rule.kind in RULES[kind].explains:
            for topic, cause in findings[kind].items():
                if cause.causes(effect):
                    findings[kind][topic] = Found(replace(cause.finding, at_once=True), cause.owner)
                    return kind
    return None


def _causes_first(verdicts: list[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: -RULES[verdict.kind].depth)
