"""`otel-lens report`: prints the report of recordings."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from otel_lens.cli.common import Command, as_root_option, config_option, lang_option, settings_from
from otel_lens.cli.completers import files
from otel_lens.cli.page import Reporter, html_option


@click.command(cls=Command)
@click.argument("recordings", type=Path, nargs=-1, required=True, metavar="FILE...", shell_complete=files)
@lang_option
@html_option
@as_root_option
@config_option
def report(recordings: tuple[Path, ...], html: Path | None, **options: Any) -> None:
    """Print the report of a recording, or of several together. Needs no privileges."""
    from otel_lens.export.recording.progress import read_showing_progress
    from otel_lens.model import Verdict
    from otel_lens.verdicts.wording import reworded

    lang = settings_from(options)["lang"]
    # a file that is named twice is read once
    recordings = tuple({os.path.realpath(path): path for path in recordings}.values())
    with contextlib.closing(Reporter(lang, html, recordings)) as reporter:
        for record in read_showing_progress(recordings, reporter.report.gaps.append):
            reporter.report.add(reworded(record, lang) if isinstance(record, Verdict) else record)
        try:
            reporter.report.print(sys.stdout)
        finally:  # the page is written even if stdout is a closed pipe
            reporter.save()
