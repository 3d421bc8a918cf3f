"""The live view as lines: a heading, then open verdicts, tables, and what the agent cannot see."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from otel_lens.lang import Translator
from otel_lens.model import LensError, Level, Verdict
from otel_lens.model.text import printable
from otel_lens.report import phrases
from otel_lens.report.findings import Finding
from otel_lens.report.top.board import RECENT_S, Board
from otel_lens.report.top.grid import Grid
from otel_lens.report.top.lines import Line, Piece, hanging, width_of

SHOWN_ALARMS = 20
SHOWN_NOTES = 5

_WIDEST_PROSE = 120
_FEWEST_ROWS = 4
_NAME_WIDTHS = 14, 42


class Watching(NamedTuple):
    """What is watched, with which probes, and why the others are off."""

    target: str
    probes: Sequence[str]
    failures: Mapping[str, LensError]


class Frame(NamedTuple):
    #: These stay in place while the body scrolls.
    heading: list[Line]
    body: list[Line]
    #: Whether verdicts need more than their share of the screen.
    crowded: bool


class Layout:
    def __init__(self, board: Board, watching: Watching, _: Translator) -> None:
        self._board, self._watching, self._ = board, watching, _

    def frame(self, now: int, messages: Sequence[str], width: int, height: int, in_full: bool) -> Frame:
        """Verdicts past half of the height get a line each, unless `in_full`. Tables share the rest."""
        findings, prose = self._board.findings(), min(width, _WIDEST_PROSE)
        alarms = [finding for finding in findings if finding.worst.level != "ok"]
        heading = self._heading(alarms, bool(messages), width)
        whole = [self._verdict(finding, prose) for finding in alarms[:SHOWN_ALARMS]]
        fitting = max(sum(lines <= height // 2 for lines in accumulate(map(len, whole))), 1)
        body = [line for lines in (whole if in_full else whole[:fitting]) for line in lines]
        if (crowded := fitting < len(whole)) and not in_full:
            body += [[], *(self._brief(finding, width) for finding in alarms[fitting:SHOWN_ALARMS])]
        if more := len(alarms[SHOWN_ALARMS:]):
            body += [[], [Piece(self._("And {count:,} more.", count=more), "faint")]]
        body += self._tables(alarms, now, width, height - len(heading) - len(body))
        notes = sorted((one for one in findings if one.worst.level == "ok"), key=lambda one: -one.began_ns)
        body += [line for finding in notes[:SHOWN_NOTES] for line in self._verdict(finding, prose)]
        return Frame(heading, body + self._own_state(messages, prose), crowded)

    def _heading(self, alarms: list[Finding], messages: bool, width: int) -> list[Line]:
        _, watching = self._, self._watching
        headline = phrases.headline(alarms, Counter(), True, _)
        parts = [Piece(text, level or "plain") for text, level in headline]
        first = [Piece("otel-lens: ", "bold"), *(parts if alarms else [Piece(_("no open problems"), "ok")])]
        if (spare := width - width_of(first) - cell_len(target := printable(watching.target))) >= 2:
            first.append(Piece(" " * spare + target, "faint"))
        troubles = []
        if watching.failures:
            troubles.append(_("Probes off: {names}", names=", ".join(watching.failures)))
        if self._board.dropped:
            troubles.append(_("Dropped: {count:,}", count=self._board.dropped.total()))
        if messages:
            troubles.append(_("Messages below"))
        return [first, *(hanging([], "   ".join(troubles), "caution", width) if troubles else ())]

    def _lead(self, verdict: Verdict) -> Line:
        level = phrases.level(verdict.level, self._)
        return [Piece(f"{level}  ", verdict.level), Piece(f"{verdict.kind}  ", "bold")]

    def _brief(self, finding: Finding, width: int) -> Line:
        lead, summary = self._lead(finding.worst), printable(finding.worst.summary)
        room = max(width - width_of(lead), 1)
        return [
            *lead,
            Piece(summary if cell_len(summary) <= room else f"{set_cell_size(summary, room - 1)}…"),
        ]

    def _verdict(self, finding: Finding, width: int) -> list[Line]:
        _, verdict, lead = self._, finding.worst, self._lead(finding.worst)
        notes = phrases.notes(finding, self._board.extent, _)
        if width_of(lead) + cell_len(notes) <= width:
            lines = [[], [*lead, Piece(notes, "faint")]]
        else:
            lines = [[], lead, *hanging([Piece("  ")], notes, "faint", width)]
        lines += hanging([Piece("  ")], verdict.summary, "plain", width)
        if verdict.next_step and verdict.incident_state != "closed":
            lines += hanging([Piece("  " + _("Next: "), "accent")], verdict.next_step, "plain", width)
        return lines

    def _tables(self, alarms: list[Finding], now: int, width: int, height: int) -> list[Line]:
        alarmed: dict[str, Level] = {}
        for verdict in sorted((finding.worst for finding in alarms), key=lambda one: one.level == "warning"):
            alarmed |= dict.fromkeys((verdict.owner.workload.name, *verdict.culprit), verdict.level)
        latest = self._board.latest(now)
        grids = [
            Grid(panel, rows, alarmed, latest, self._) for panel, rows in self._board.rows.items() if rows
        ]
        if not grids:
            return [[], *hanging([], self._("No activity in the last minute."), "faint", width)]
        most = max(height, _FEWEST_ROWS)
        while most > _FEWEST_ROWS and sum(2 + min(len(grid.names), most + 1) for grid in grids) > height:
            most -= 1
        longest = max(cell_len(printable(name)) for grid in grids for name in grid.names[: most + 1]) + 2
        name_width = max(min(longest, _NAME_WIDTHS[1], width * 2 // 5), _NAME_WIDTHS[0])
        lines: list[Line] = []
        for grid in grids:  # one more row takes no more room than saying that there is one
            lines += [[], *grid.lines(width, name_width, most + (len(grid.names) == most + 1))]
        return lines

    def _own_state(self, messages: Sequence[str], width: int) -> list[Line]:
        _, watching = self._, self._watching
        troubles = [
            *(
                f"{_('The {probe} probe is off.', probe=name)} {why}"
                for name, why in watching.failures.items()
            ),
            *(
                _("Dropped by {probe}: {count:,} ({reason})", probe=probe, reason=reason, count=count)
                for (probe, reason), count in self._board.dropped.most_common()
            ),
            *messages,
        ]
        about = _(
            "Figures cover {recent:time}, and failures a minute. Sparklines have a column a second.",
            recent=RECENT_S,
        )
        probes = _("Probes on: {names}", names=", ".join(sorted(watching.probes)))
        lines = [
            line for text in troubles for line in hanging([Piece("! ", "caution")], text, "plain", width)
        ]
        limits = (
            f"{_('The {probe} probe is limited.', probe=name)} {why}"
            for name, why in self._board.limited.items()
        )
        lines += [line for text in (about, *limits, probes) for line in hanging([], text, "faint", width)]
        return [[], *lines]
