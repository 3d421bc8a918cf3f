"""The text around verdicts that the terminal report, the page and `top` share."""

from collections import Counter

from otel_lens.lang import Translator, message
from otel_lens.model import Level
from otel_lens.model.text import printable
from otel_lens.report.extent import Extent
from otel_lens.report.verdict_groups import VerdictGroup

_LEVELS = {"warning": message("WARNING"), "caution": message("CAUTION"), "ok": message("OK")}
_COUNTS: dict[Level, str] = {"warning": message("{count:#warning}"), "caution": message("{count:#caution}")}


def level(name: Level, _: Translator) -> str:
    """Returns a level's name for display, as in `WARNING`."""
    return _(_LEVELS[name])


def headline(
    groups: list[VerdictGroup], overflow: Counter[Level], saw_activity: bool, _: Translator
) -> list[tuple[str, Level | None]]:
    """Returns the report's first line, as in `1 warning, 2 cautions`.

    It comes in pieces, each with the level that colours it, or None. `overflow` counts verdicts that are in
    no group.
    """
    counts = Counter(group.worst.level for group in groups) + overflow
    parts: list[tuple[str, Level | None]] = []
    for name, words in _COUNTS.items():
        if counts[name]:
            parts += [(_(", "), None), (_(words, count=counts[name]), name)]
    if parts:
        return parts[1:]
    if groups or saw_activity:
        return [(_("no problems found."), "ok")]
    return [(_("nothing was seen. The probes recorded no activity, so there is nothing to judge."), None)]


def notes(group: VerdictGroup, extent: Extent, _: Translator) -> str:
    """Returns the details beside a verdict's kind: its process, host, time, repeats and cause."""
    verdict = group.worst
    parts = [printable(verdict.owner.label), extent.clock(group.began_ns)]
    if host := extent.host(verdict.owner.workload):
        parts.insert(1, _("on {host}", host=host))
    if group.closed_ns is not None:
        parts.append(_("closed at {clock}", clock=extent.clock(group.closed_ns)))
    if group.times > 1:
        parts.append(_("{count:,} times", count=group.times))
    if verdict.caused_by:
        parts.append(_("caused by {kind}", kind=verdict.caused_by))
    return _(", ").join(parts)
