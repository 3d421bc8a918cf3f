"""Writes the file of `--output`, and rotates it."""

import contextlib
import fcntl
import logging
import os
import stat
from pathlib import Path

from otel_lens import invoker
from otel_lens.export.transport import ExportError
from otel_lens.model import LensError
from otel_lens.model.text import printable

log = logging.getLogger(__name__)


class PartHeader(bytes):
    """A line that begins the next part. `Writer` rotates the file before it writes one."""


def append(fd: int, lines: bytes, length: int) -> None:
    """Appends all of `lines` to a file that is `length` long, or else none of them and raises OSError.

    A failure makes the file's lock a shared one. That still keeps other writers out, and tells `report` that
    the file is no longer all that has been recorded so far.
    """
    try:
        rest = memoryview(lines)
        while rest:
            rest = rest[os.write(fd, rest) :]
    except OSError:
        with contextlib.suppress(OSError):  # Half a line would spoil the next one, once there is room.
            os.ftruncate(fd, length)
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        raise


class Writer:
    """A `Transport` that appends to a file, and keeps `keep` older parts of it.

    The file is opened at once, but keeps its old contents until there is a line to write. They then become an
    older part if `rotating`, and are discarded if not.
    """

    def __init__(self, path: Path, keep: int = 0, *, rotating: bool = False) -> None:
        self._path = Path(os.path.realpath(path))  # Rotation should rename a link's target, not the link.
        self._name = printable(str(path))
        self._keep, self._rotating = keep, rotating
        self._created = not os.path.lexists(path)
        self._length: int | None = None
        #: The current part's first line, until there has been room for it.
        self._header = b""
        self._warned = False
        try:
            # Without O_NONBLOCK, opening a pipe that nobody reads would hang.
            self._fd = invoker.open_output(
                path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            )
        except OSError as error:
            raise LensError(
                f"Cannot write {self._name}: {error.strerror}",
                "Give --output a file in a folder that exists and that you may write to",
            ) from None
        os.set_blocking(self._fd, True)
        self.regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self.regular and not lock(self._fd):
            os.close(self._fd)
            raise LensError(f"Another process is recording to {self._name}", "Give --output another file")

    def send(self, body: bytes) -> None:
        try:
            if self._length is None:
                self._length, self._header, body = 0, body, b""
                if self.regular:
                    self._prepare_first_write()
                if self._length:  # It could not be rotated, and a crash may have cut off its last line.
                    self._header = b"\n" + self._header
            elif isinstance(body, PartHeader):
                self._header, body = body, b""
                self._rotate()
            append(self._fd, lines := self._header + body, self._length)
            self._length, self._header = self._length + len(lines), b""
        except OSError as error:
            raise ExportError(
                "write_failed",
                f"Cannot write {self._name}: {error.strerror}, so the recording is incomplete",
                "Make room, or give --output a file on another disk",
            ) from None

    def close(self) -> None:
        """Closes the file, and removes it if it was created here and never written."""
        with contextlib.suppress(OSError):
            if self._created and self._length is None:
                with invoker.acting():
                    self._path.unlink()
        with contextlib.suppress(OSError):
            os.close(self._fd)

    def _prepare_first_write(self) -> None:
        """Rotates or discards the file's old contents, and makes it private to its owner."""
        if self._rotating and (length := os.fstat(self._fd).st_size):
            self._length = length
            self._rotate()
        else:
            os.ftruncate(self._fd, 0)
        # It may be another user's file that we can write to, but not change the mode of.
        with contextlib.suppress(PermissionError), invoker.acting():
            os.fchmod(self._fd, 0o600)

    def _rotate(self) -> None:
        """Renames FILE to FILE.1, FILE.1 to FILE.2 and so on. If that fails, the file goes on growing."""
        fresh = self._part("new")
        try:
            with invoker.acting(), contextlib.ExitStack() as on_error:
                fresh.unlink(missing_ok=True)
                fd = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
                on_error.callback(os.close, fd)
                on_error.callback(fresh.unlink)
                lock(fd)
                self._shift()
                fresh.replace(self._path)
                on_error.pop_all()
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "Cannot rotate %s: %s. It goes on growing until its folder can be written to.",
                    *(self._name, error.strerror),
                )
            return
        self._fd, old, self._length = fd, self._fd, 0
        with contextlib.suppress(OSError):
            os.close(old)

    def _shift(self) -> None:
        """Renames only the parts before the first gap, so that a rotation that keeps failing loses none."""
        names = [self._path, *map(self._part, range(1, self._keep + 1))]
        gap = next((n for n, name in enumerate(names) if not os.path.lexists(name)), self._keep)
        for number in reversed(range(gap)):
            names[number].replace(names[number + 1])

    def _part(self, suffix: object) -> Path:
        return self._path.with_name(f"{self._path.name}.{suffix}")


def lock(fd: int) -> bool:
    """Locks the file. Returns False only if another process holds the lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Cluster file systems are often mounted without locks.
        return not isinstance(error, BlockingIOError)
    return True
