"""The report as text: wrapped and in colour on a terminal, one plain line a sentence elsewhere."""

import time
from collections import Counter
from typing import TextIO

import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from otel_lens.model.text import printable
from otel_lens.report.findings import Finding, Findings
from otel_lens.report.tables import Table

SHOWN_FINDINGS = 20
SHOWN_ROWS = 8

_COLOURS = {"warning": "red", "caution": "yellow", "ok": "green"}
_WIDEST = 110
#: A line that the terminal wraps is better than a figure cut short.
_NARROWEST_TABLE = 80
_UNBROKEN = 1_000_000


def show(file: TextIO, findings: Findings, tables: list[Table], saw_activity: bool) -> None:
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDEST) if file.isatty() else _UNBROKEN
    ordered = findings.in_order()
    with console.capture() as captured:
        console.print(_headline(ordered, saw_activity))
        for finding in ordered[:SHOWN_FINDINGS]:
            _print_finding(console, finding)
        if more := len(ordered[SHOWN_FINDINGS:]) + findings.passed_over:
            console.print(f"\nAnd {more:,} more.", style="dim")
        console.width = max(console.width, _NARROWEST_TABLE)
        for table in tables:
            _print_table(console, table)
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    file.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
    file.flush()


def _headline(findings: list[Finding], saw_activity: bool) -> Text:
    levels = Counter(finding.worst.level for finding in findings)
    problems = [
        Text(f"{levels[level]:,} {level}{'s' * (levels[level] > 1)}", f"bold {_COLOURS[level]}")
        for level in ("warning", "caution")
        if levels[level]
    ]
    if problems:
        result = Text(", ").join(problems)
    elif findings or saw_activity:
        result = Text("no problems found.", "green")
    else:
        result = Text("nothing was seen. The probes recorded no activity, so there is nothing to judge.")
    return Text.assemble(("otel-lens: ", "bold"), result)


def _clock(time_ns: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(time_ns // 10**9))


def _print_finding(console: Console, finding: Finding) -> None:
    verdict = finding.worst
    notes = [verdict.owner.label, _clock(finding.began_ns)]
    if finding.closed_ns is not None:
        notes.append(f"closed at {_clock(finding.closed_ns)}")
    if finding.times > 1:
        notes.append(f"{finding.times:,} times")
    if verdict.caused_by:
        notes.append(f"caused by {verdict.caused_by}")
    console.print()
    heading = Text.assemble((printable(verdict.kind), "bold"), "  ", (printable(", ".join(notes)), "dim"))
    _print_hanging(console, Text(f"{verdict.level.upper():9}", f"bold {_COLOURS[verdict.level]}"), heading)
    _print_hanging(console, Text("  "), Text(printable(verdict.summary)))
    if verdict.next_step:
        _print_hanging(console, Text("  Next: ", "cyan"), Text(printable(verdict.next_step)))


def _print_hanging(console: Console, lead: Text, text: Text) -> None:
    for number, line in enumerate(text.wrap(console, max(console.width - len(lead), 1))):
        line.rstrip()
        console.print(Text.assemble(" " * len(lead) if number else lead, line), soft_wrap=True)


def _print_table(console: Console, table: Table) -> None:
    rows, more = table.top(SHOWN_ROWS)
    if not rows:
        return
    grid = rich.table.Table(box=None, pad_edge=False, header_style="dim")
    for heading in table.kind.labels:
        grid.add_column(heading, overflow="fold")
    for heading in table.kind.figures:
        grid.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console.print()
    console.print(table.kind.title, style="bold")
    console.print(Padding.indent(grid, 2))
    if more:
        console.print(f"  and {more:,} more", style="dim")
