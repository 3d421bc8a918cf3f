"""The live view as lines: a heading, then open verdicts, tables, and what the agent cannot see."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from otel_lens.lang import Translator
from otel_lens.model import LensError, Level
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


class Layout:
    def __init__(self, board: Board, watching: Watching, _: Translator) -> None:
        self._board, self._watching, self._ = board, watching, _

    def frame(self, now: int, messages: Sequence[str], width: int, height: int) -> Frame:
        """Tables get the height that verdicts leave, or a few rows each."""
        findings, prose = self._board.findings(), min(width, _WIDEST_PROSE)
        alarms = [finding for finding in findings if finding.worst.level != "ok"]
        heading = self._heading(alarms, bool(messages), width)
        body = [line for finding in alarms[:SHOWN_ALARMS] for line in self._verdict(finding, prose)]
        if more := len(alarms[SHOWN_ALARMS:]):
            body += [[], [Piece(self._("And {count:,} more.", count=more), "faint")]]
        body += self._tables(alarms, now, width, height - len(heading) - len(body))
        notes = sorted((one for one in findings if one.worst.level == "ok"), key=lambda one: -one.began_ns)
        body += [line for finding in notes[:SHOWN_NOTES] for line in self._verdict(finding, prose)]
        return Frame(heading, body + self._own_state(messages, prose))

    def _heading(self, alarms: list[Finding], messages: bool, width: int) -> list[Line]:
        _, watching = self._, self._watching
        parts = [Piece(text, level or "plain") for text, level in phrases.headline(alarms, True, _)]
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

    def _verdict(self, finding: Finding, width: int) -> list[Line]:
        _, verdict = self._, finding.worst
        lead = [
            Piece(f"{phrases.level(verdict.level, _)}  ", verdict.level),
            Piece(f"{verdict.kind}  ", "bold"),
        ]
        notes = phrases.notes(finding, _)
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
        name_width = max(min(longest, _NAME_WIDTHS[1], width // 3), _NAME_WIDTHS[0])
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
            "Figures cover {recent:time}; sparklines have a column a second. Probes on: {names}",
            recent=RECENT_S,
            names=", ".join(watching.probes),
        )
        lines = [
            line for text in troubles for line in hanging([Piece("! ", "caution")], text, "plain", width)
        ]
        return [[], *lines, *hanging([], about, "faint", width)]
