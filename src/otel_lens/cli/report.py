"""`otel-lens report`"""

import sys
from pathlib import Path

import click

from otel_lens.cli.common import Command


@click.command(cls=Command)
@click.argument("file", type=Path)
def report(file: Path) -> None:
    """Print the report of a recording. Needs no privileges."""
    from otel_lens.export.recording import read
    from otel_lens.report import Report

    summary = Report()
    for record in read(file):
        summary.add(record)
    summary.print(sys.stdout)
