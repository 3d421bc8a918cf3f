"""A progress bar while a large recording is read."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from otel_lens.export.recording.reader import read
from otel_lens.model.records import Record

#: About half a second's worth.
LARGE_BYTES = 16 * 10**6


def read_showing_progress(paths: Sequence[Path]) -> Iterator[Record]:
    """As `read`. The bar is on stderr, only if that is a terminal, and leaves nothing behind."""
    total = 0
    with contextlib.suppress(OSError):  # `read` explains it
        total = sum(path.stat().st_size for path in paths)
    if total < LARGE_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield from read(*paths)
        return

    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield from read(*paths, advance=lambda size: bar.advance(task, size))
