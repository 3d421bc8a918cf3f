"""Writes the log from a thread of its own, so that a full pipe or a stopped terminal holds up nothing.

The descriptor cannot be made non-blocking instead: `run`'s command and the shell share its flags.
"""

import logging
import os
import select
import signal
import sys
import threading
from collections import deque
from typing import Any

from otel_lens.model.text import printable

#: Messages that would make more than this wait are dropped, and counted.
MOST_WAITING_BYTES = 1 << 20
#: How long `flush` waits for a reader.
FLUSH_S = 0.5


class _Formatter(logging.Formatter):
    """Formats a message as one line, and makes it and any traceback safe to print on a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"otel-lens: {printable(record.message)}"

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"  {printable(line)}" for line in super().formatException(ei).split("\n"))


class Handler(logging.Handler):
    """Queues messages for a descriptor. Only `flush` waits, and `logging` calls that as Python exits."""

    def __init__(self, fd: int, encoding: str) -> None:
        super().__init__()
        self.setFormatter(_Formatter())
        self._fd, self._encoding = fd, encoding
        self._changed = threading.Condition()
        #: The first is being written.
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        #: How many messages were dropped since `take_dropped`, and since the log last said so.
        #: All are dropped until it has, so that there is one gap and it is marked where it is.
        self._dropped = self._unmentioned = 0
        self._writer: threading.Thread | None = None
        #: Whether a flush has timed out, with nothing written since.
        self._stalled = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception as error:  # `handleError` would write to stderr itself
            text = f"otel-lens: {record.msg!a} cannot be formatted: {error!a}"
        with self._changed:
            if self._unmentioned or self._waiting_bytes + len(text) > MOST_WAITING_BYTES:
                self._dropped += 1
                self._unmentioned += 1
                self._changed.notify_all()
            else:
                self._queue(text)
            if not self._writer:
                self._start()

    def flush(self) -> None:
        """Waits a short time for what is queued to be written, unless that has just been tried in vain."""
        with self._changed:
            if not self._stalled:
                self._stalled = not self._changed.wait_for(
                    lambda: not (self._waiting or self._unmentioned), FLUSH_S
                )

    def take_dropped(self) -> int:
        """Returns how many messages were dropped since the last call."""
        with self._changed:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def _queue(self, text: str) -> None:
        self._waiting.append(f"{text}\n".encode(self._encoding, "backslashreplace"))
        self._waiting_bytes += len(self._waiting[-1])
        self._changed.notify_all()

    def _start(self) -> None:
        """Starts the writer with all Unix signals blocked, so that it takes none that others await."""
        self._writer = threading.Thread(target=self._write_for_ever, name="log", daemon=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._writer.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._unmentioned)
                if self._unmentioned and self._waiting_bytes <= MOST_WAITING_BYTES / 2:
                    self._queue(
                        f"otel-lens: {self._unmentioned:,} messages were dropped, as stderr was not read."
                    )
                    self._unmentioned = 0
                line = self._waiting[0]
            written = self._write(line)
            with self._changed:
                self._waiting_bytes -= len(self._waiting.popleft())
                self._dropped += not written
                self._stalled = False
                self._changed.notify_all()

    def _write(self, line: bytes) -> bool:
        """Writes a whole line, however long that takes. Returns False if the descriptor refuses it."""
        while line:
            try:
                line = line[os.write(self._fd, line) :]
            except BlockingIOError:  # another process has made it non-blocking
                select.select([], [self._fd], [])
            except OSError:
                return False
        return True


_installed: list[Handler] = []


def install() -> None:
    """Sends the log to stderr, with the warnings and uncaught exceptions that Python would write there."""
    if logging.root.handlers:
        return
    # If stderr was closed at the start, its number may come to stand for a recording or a map.
    if stderr := sys.__stderr__:
        _installed.append(Handler(stderr.fileno(), stderr.encoding))
    logging.root.addHandler(_installed[0] if _installed else logging.NullHandler())
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    sys.unraisablehook = lambda failed: _log_uncaught(failed.exc_value)
    threading.excepthook = lambda failed: _log_uncaught(failed.exc_value)


def _log_uncaught(error: BaseException | None) -> None:
    logging.critical("An unexpected error. Please report it as a bug.", exc_info=error)


def flush() -> None:
    """Gives the log a short time to be written. Call it before writing to stderr directly, or `os._exit`."""
    for handler in _installed:
        handler.flush()


def take_dropped() -> int:
    """Returns how many messages were dropped since the last call."""
    return sum(handler.take_dropped() for handler in _installed)
