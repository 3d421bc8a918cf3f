"""Prints the output of `otel-lens explain`."""

from collections.abc import Mapping
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from otel_lens.lang import Translator
from otel_lens.report import terminal
from otel_lens.report.explain import Entry, KindHelp
from otel_lens.report.terminal import print_hanging


def show_kinds(file: TextIO, kinds: Mapping[str, str], _: Translator) -> None:
    """Prints every kind with its one-line meaning."""
    with terminal.buffered_console(file) as console:
        _print_aligned(console, [Entry(*item) for item in kinds.items()], "")
        console.print()
        print_hanging(console, Text(), Text(_("`otel-lens explain KIND` says more of one."), "dim"))


def show_kind(file: TextIO, kind: str, kind_help: KindHelp, _: Translator) -> None:
    """Prints one kind's meaning, rule and next steps."""
    with terminal.buffered_console(file) as console:
        print_hanging(console, Text(f"{kind}  ", "bold"), Text(kind_help.summary))
        console.print("\n" + _("What it means"), style="bold")
        print_hanging(console, Text("  "), Text(kind_help.means))
        console.print("\n" + _("The rule"), style="bold")
        _print_aligned(console, kind_help.rule, "  ")
        console.print(
            "\n" + (_("What to try, by case") if kind_help.steps[1:] else _("What to try")), style="bold"
        )
        for cases, step in kind_help.steps:
            if cases:
                print_hanging(console, Text("  "), Text(cases, "cyan"))
            print_hanging(console, Text("    " if cases else "  "), Text(step))


def _print_aligned(console: Console, entries: list[Entry], indent: str) -> None:
    width = max(cell_len(entry.label) for entry in entries) + 2
    for label, text in entries:
        print_hanging(console, Text(indent + set_cell_size(label, width if label else 0), "cyan"), Text(text))
