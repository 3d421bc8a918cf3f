"""Writes the file of `--output`, and rotates it."""

import contextlib
import fcntl
import logging
import os
import re
import stat
from pathlib import Path

from otel_lens import invoker
from otel_lens.export.recording import parts
from otel_lens.export.transport import ExportError
from otel_lens.model import LensError
from otel_lens.model.text import printable

log = logging.getLogger(__name__)

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/\d+")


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
    """A `Transport` that appends to a file. What the file held before becomes an older part of it.

    A writer that is closed before its first line puts that back. The newest `keep` older parts stay, and
    as many more as fit in the room of that many full ones.
    """

    def __init__(self, path: Path, keep: int = 0, rotate_size: int = 0) -> None:
        self._path = Path(os.path.realpath(path))  # Rotation should rename a link's target, not the link.
        self._name = printable(str(path))
        self._keep, self._rotate_size = keep, rotate_size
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
        # Whoever passed a descriptor chose between `>` and `>>`, and would go on writing to a renamed file.
        in_the_way = self.regular and os.fstat(self._fd).st_size and not _DESCRIPTOR.fullmatch(str(path))
        #: How many files were renamed to make way.
        self._shifted = self._set_aside() if in_the_way else 0

    def send(self, body: bytes) -> None:
        try:
            if self._length is None:
                self._length, self._header, body = 0, body, b""
                if self.regular:
                    self._prepare_first_write()
                if self._length:  # It was not rotated, and a crash may have cut off its last line.
                    self._header = b"\n" + self._header
            elif isinstance(body, PartHeader):
                self._header, body = body, b""
                try:
                    self._begin_file()
                    self._length = 0
                except OSError as error:
                    self._warn_of_growth(error)
                self._prune()
            append(self._fd, lines := self._header + body, self._length)
            self._length, self._header = self._length + len(lines), b""
        except OSError as error:
            raise ExportError(
                "write_failed",
                f"Cannot write {self._name}: {error.strerror}, so the recording is incomplete",
                "Make room, or give --output a file on another disk",
            ) from None

    def close(self) -> None:
        """Closes the file, and if it was never written leaves its folder as it was found."""
        if self._length is None and (self._created or self._shifted):
            with contextlib.suppress(OSError), invoker.acting():
                self._path.unlink()
                parts.shift_back(self._path, self._shifted)
        with contextlib.suppress(OSError):
            os.close(self._fd)

    def _set_aside(self) -> int:
        """Makes the file's old contents an older part, and returns how many files that renamed."""
        try:
            return self._begin_file()
        except OSError as error:
            if self._rotate_size:  # A daemon must come back after a restart, so it adds to the file.
                self._warn_of_growth(error)
                return 0
            os.close(self._fd)
            raise LensError(
                f"{self._name} is not empty, and cannot be renamed to keep what it holds: {error.strerror}",
                "Give --output a new file, or move that one away",
            ) from None

    def _prepare_first_write(self) -> None:
        """Makes the file private to its owner, and deletes the parts that it has pushed out."""
        self._length = os.fstat(self._fd).st_size
        # It may be another user's file that we can write to, but not change the mode of.
        with contextlib.suppress(PermissionError), invoker.acting():
            os.fchmod(self._fd, 0o600)
        if self._shifted:
            self._prune()

    def _begin_file(self) -> int:
        """Renames the file and its parts, goes on in a new file, and returns how many were renamed.

        If it raises OSError, the names and the open file are as they were.
        """
        with invoker.acting(), contextlib.ExitStack() as on_error:
            shifted = parts.shift(self._path)
            on_error.callback(parts.shift_back, self._path, shifted)
            fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
            on_error.pop_all()
        lock(fd)
        self._fd, old = fd, self._fd
        with contextlib.suppress(OSError):
            os.close(old)
        return shifted

    def _prune(self) -> None:
        try:
            with invoker.acting():
                parts.prune(self._path, self._keep, self._rotate_size or parts.USUAL_SIZE)
        except OSError as error:
            self._warn_of_growth(error)

    def _warn_of_growth(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "Cannot rotate %s: %s. It goes on growing until that is mended.", self._name, error.strerror
            )


def lock(fd: int) -> bool:
    """Locks the file. Returns False only if another process holds the lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Cluster file systems are often mounted without locks.
        return not isinstance(error, BlockingIOError)
    return True
