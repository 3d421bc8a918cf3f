"""Shows a progress bar while large recordings are read."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from otel_lens.export.recording.reader import read
from otel_lens.model.gaps import Gap
from otel_lens.model.records import Record

#: Less than this is read in about half a second, and gets no bar.
LARGE_BYTES = 16 * 10**6


def read_showing_progress(paths: Sequence[Path], on_gap: Callable[[Gap], object]) -> Iterator[Record]:
    """Works like `read`, with a temporary progress bar on stderr if that is a terminal."""
    total = 0
    with contextlib.suppress(OSError):  # `read` reports the error
        total = sum(path.stat().st_size for path in paths)
    if total < LARGE_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield from read(*paths, on_gap=on_gap)
        return

    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield from read(*paths, on_gap=on_gap, advance=lambda size: bar.advance(task, size))
