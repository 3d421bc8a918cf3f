"""The file behind `--output`."""

import contextlib
import fcntl
import os
import stat
from pathlib import Path

from otel_lens.export.transport import Failure
from otel_lens.model import LensError
from otel_lens.model.text import printable


class Writer:
    """Opens the file at once, but leaves what it holds until there is a line to replace it with."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._name = printable(str(path))
        self._created = not os.path.lexists(path)
        self._length: int | None = None
        try:
            # Without O_NONBLOCK, opening a pipe that nobody reads would hang.
            self._fd = os.open(
                path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY, 0o600
            )
        except OSError as error:
            raise LensError(
                f"Cannot write {self._name}: {error.strerror}",
                "Give --output a file in a folder that exists and that you may write to",
            ) from None
        os.set_blocking(self._fd, True)
        self._regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self._regular:
            self._lock()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._fd)
            raise LensError(
                f"Another process is recording to {self._name}", "Give --output another file"
            ) from None
        except OSError:
            pass  # Cluster file systems are often mounted without locks.

    def send(self, body: bytes) -> None:
        try:
            if self._length is None:
                self._length = 0
                if self._regular:
                    os.ftruncate(self._fd, 0)
                    with contextlib.suppress(PermissionError):  # Someone else's file, open to us.
                        os.fchmod(self._fd, 0o600)
            rest = memoryview(body)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            self._length += len(body)
        except OSError as error:
            with contextlib.suppress(OSError):  # Half a line would spoil the next one, once there is room.
                os.ftruncate(self._fd, self._length or 0)
            raise Failure(
                "write_failed",
                f"Cannot write {self._name}: {error.strerror}, so the recording is incomplete",
                "Make room, or give --output a file on another disk",
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._created and self._length is None:
                self._path.unlink()
        with contextlib.suppress(OSError):
            os.close(self._fd)
