"""Finds out which signals a whole process group was sent.

The kernel does not tell a process whether a signal was for it alone. So a witness, a process that nobody has
a reason to signal by itself, sits in the group and reports what it gets.
"""

import contextlib
import select
import signal
import socket

from otel_lens.launch.processes import is_stopped
from otel_lens.launch.signals import RECORD, Inbox, Received, send

_THAT_IS_ALL = b"."
_PATIENCE_S = 0.05


class Witness:
    """Both ends of the channel to a witness. Run `serve` in a helper process, and then call `started`."""

    def __init__(self) -> None:
        self._channel, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = 0
        self.alive = False

    def serve(self) -> None:
        """Reports this process's signals until the channel is closed."""
        inbox, channel = Inbox(), self.far_end.fileno()
        while True:
            asked = channel in select.select([inbox.fileno(), channel], [], [])[0]
            if asked and not self.far_end.recv(1):
                return
            for received in inbox.take():
                self.far_end.send(RECORD.pack(*received))
            if asked:
                self.far_end.send(_THAT_IS_ALL)

    def started(self, pid: int) -> None:
        self.far_end.close()
        self.pid, self.alive = pid, True

    def fileno(self) -> int:
        """Returns a descriptor that is readable when there is something to `take`."""
        return self._channel.fileno()

    def take(self) -> list[Received]:
        """Returns every signal that the witness has been sent since the last call."""
        seen: list[Received] = []
        with contextlib.suppress(OSError):
            self._channel.send(b"?")
            while message := self._next_message():
                if message == _THAT_IS_ALL:
                    return seen
                seen.append(Received(*RECORD.unpack(message)))
        self.alive = False
        return seen

    def close(self) -> None:
        """Makes the witness exit."""
        self._channel.close()
        if self.alive:
            self._wake()

    def _next_message(self) -> bytes:
        while not select.select([self._channel], [], [], _PATIENCE_S)[0]:
            self._wake()
        return self._channel.recv(RECORD.size)

    def _wake(self) -> None:
        if is_stopped(self.pid):  # its group got SIGSTOP
            send(self.pid, signal.SIGCONT)
