"""Does for the command what `run` cannot while it is itself stopped or killed."""

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Iterator

from otel_lens.launch.processes import is_stopped, signals_of, start_helper
from otel_lens.launch.signals import send
from otel_lens.launch.witness import Witness

_POLL_S = 0.05
_PID_BYTES = 16


class Keeper:
    """A process in a session of its own, whose child is a `witness` in the process group of `run`.

    As a parent, it learns when that group gets SIGKILL or SIGSTOP, which nobody inside the group can catch.
    If `run` leads its group, the keeper then does the same to the group that the command leads, if any.
    """

    def __init__(self, leading: bool) -> None:
        self._leading, self._run = leading, os.getpid()
        self._command = 0
        self.witness = Witness()
        self._channel, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = start_helper(self._serve, self._far_end, self.witness.far_end)
        self._far_end.close()
        self.witness.started(int(self._channel.recv(_PID_BYTES)))

    def introduce(self, command: int) -> None:
        """Tells the keeper the command's pid."""
        self._tell(b"%d" % command)

    @contextlib.contextmanager
    def waking(self) -> Iterator[None]:
        """Inside this block, `run` gets SIGCONT if the command is not stopped.

        Otherwise a SIGCONT to the command alone would leave `run` stopped for ever.
        """
        self._tell(b"stopping")
        yield
        self._tell(b"awake")

    def close(self) -> None:
        """Ends the keeper and its witness."""
        self._channel.close()
        self.witness.close()
        os.waitpid(self.pid, 0)

    def _tell(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def _serve(self) -> None:
        witness = start_helper(self.witness.serve, self.witness.far_end)
        self.witness.far_end.close()
        os.setsid()  # a parent elsewhere in the session would keep the group from counting as orphaned
        self._far_end.send(b"%d" % witness)
        self._command = int(self._far_end.recv(_PID_BYTES) or 0)
        threading.Thread(target=self._wake, args=[witness], daemon=True).start()
        while True:
            status = os.waitpid(witness, os.WUNTRACED | os.WCONTINUED)[1]
            if os.WIFSIGNALED(status) and self._run_is_killed():
                self._repeat(signal.SIGKILL)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                return
            self._repeat(signal.SIGSTOP if os.WIFSTOPPED(status) else signal.SIGCONT)

    def _run_is_killed(self) -> bool:
        """Tells SIGKILL to the group from the death of the witness alone, as by the OOM killer.

        The kernel signals a whole group before any member can exit, and SIGKILL stays pending to the end.
        """
        return signal.SIGKILL in signals_of(self._run, "ShdPnd") or os.getppid() != self._run

    def _repeat(self, number: int) -> None:
        if self._leading and self._command:
            send(-self._command, number)

    def _wake(self, witness: int) -> None:
        """Serves `waking` while `run` lives. Then wakes the witness, which cannot exit while stopped."""
        while self._far_end.recv(_PID_BYTES):
            while not select.select([self._far_end], [], [], _POLL_S)[0]:
                if not is_stopped(self._command):
                    send(self._run, signal.SIGCONT)
            self._far_end.recv(_PID_BYTES)
        send(witness, signal.SIGCONT)
