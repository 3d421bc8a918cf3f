"""The `--html` option, and the writing of its file."""

import codecs
import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from otel_lens.cli.common import log
from otel_lens.cli.completers import files
from otel_lens.model import LensError

html_option = click.option(
    "--html", type=Path, metavar="PAGE", shell_complete=files, help="Write the report as a web page too."
)


def _holds_otlp(path: Path) -> bool:
    """Returns whether the file is a recording, as it is when `--html *.jsonl` takes one for the page."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b'{"resource')


class Reporter:
    """Holds the `report` that a command adds records to, and writes it as a web page if `page` is given.

    The page's file is opened at once, so that a bad path fails early, but it keeps its old contents until
    `save`. It is refused if it is a recording.
    """

    def __init__(self, lang: str, page: Path | None, recordings: Sequence[Path]) -> None:
        from otel_lens import invoker
        from otel_lens.report import Report

        self._fd: int | None = None
        if not page:
            self.report = Report(lang)
            return
        from otel_lens.report.html import Page

        self.report = self._page = Page(lang)
        self._path, self._unused = page, not os.path.lexists(page)
        with self._writing():
            # Without O_NONBLOCK, opening a pipe that nobody reads would hang.
            self._fd = invoker.open_output(page, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY)
        os.set_blocking(self._fd, True)
        # This follows the open, because two names of a file that does not exist yet cannot be compared.
        if any(os.path.exists(one) and page.samefile(one) for one in recordings) or _holds_otlp(page):
            self.close()
            raise LensError(f"{page} is a recording", "Give --html another file, such as report.html")

    def save(self) -> None:
        """Writes the page, if one was asked for."""
        if self._fd is None:
            return
        html = self._page.html()
        with self._writing(), open(self._fd, "w", encoding="utf-8", closefd=False) as file:
            if stat.S_ISREG(os.fstat(self._fd).st_mode):
                file.truncate(0)
            file.write(html)
        self._unused = False
        log.info("Wrote %s", self._path)

    def close(self) -> None:
        """Closes the page's file, and removes it if it was created here and never written."""
        from otel_lens import invoker

        if self._fd is not None:
            os.close(self._fd)
            if self._unused:
                with contextlib.suppress(OSError), invoker.acting():
                    self._path.unlink()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns an OSError into a LensError that names the page."""
        try:
            yield
        except OSError as error:
            raise LensError(
                f"Cannot write {self._path}: {error.strerror}",
                "Give --html a file in a folder that exists, has room, and that you may write to",
            ) from None
