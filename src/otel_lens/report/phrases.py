"""The words around verdicts that every view of them shares."""

from collections import Counter

from otel_lens.lang import Translator, message
from otel_lens.model import Level
from otel_lens.model.text import printable
from otel_lens.report.extent import Extent
from otel_lens.report.findings import Finding

_LEVELS = {"warning": message("WARNING"), "caution": message("CAUTION"), "ok": message("OK")}
_COUNTS: dict[Level, str] = {"warning": message("{count:#warning}"), "caution": message("{count:#caution}")}


def level(name: Level, _: Translator) -> str:
    return _(_LEVELS[name])


def headline(
    findings: list[Finding], passed_over: Counter[Level], saw_activity: bool, _: Translator
) -> list[tuple[str, Level | None]]:
    """Its parts, each with the level that colours it."""
    counts = Counter(finding.worst.level for finding in findings) + passed_over
    parts: list[tuple[str, Level | None]] = []
    for name, words in _COUNTS.items():
        if counts[name]:
            parts += [(_(", "), None), (_(words, count=counts[name]), name)]
    if parts:
        return parts[1:]
    if findings or saw_activity:
        return [(_("no problems found."), "ok")]
    return [(_("nothing was seen. The probes recorded no activity, so there is nothing to judge."), None)]


def notes(finding: Finding, extent: Extent, _: Translator) -> str:
    """Whose it is, where, when, how often and why."""
    verdict = finding.worst
    parts = [printable(verdict.owner.label), extent.clock(finding.began_ns)]
    if host := extent.host(verdict.owner.workload):
        parts.insert(1, _("on {host}", host=host))
    if finding.closed_ns is not None:
        parts.append(_("closed at {clock}", clock=extent.clock(finding.closed_ns)))
    if finding.times > 1:
        parts.append(_("{count:,} times", count=finding.times))
    if verdict.caused_by:
        parts.append(_("caused by {kind}", kind=verdict.caused_by))
    return _(", ").join(parts)
