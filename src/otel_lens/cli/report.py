"""`otel-lens report`"""

import sys
from pathlib import Path
from typing import Any

import click

from otel_lens.cli.common import Command, lang_option, settings_from
from otel_lens.cli.completion import files


@click.command(cls=Command)
@click.argument("recordings", type=Path, nargs=-1, required=True, metavar="FILE...", shell_complete=files)
@lang_option
def report(recordings: tuple[Path, ...], **options: Any) -> None:
    """Print the report of a recording, or of several together. Needs no privileges."""
    from otel_lens.export.recording import read_showing_progress
    from otel_lens.model import Verdict
    from otel_lens.report import Report
    from otel_lens.verdicts import reworded

    lang = settings_from(options)["lang"]
    summary = Report(lang)
    for record in read_showing_progress(recordings):
        summary.add(reworded(record, lang) if isinstance(record, Verdict) else record)
    summary.print(sys.stdout)
