"""The signal state and resource limits that `run` started with, which its command must start with too."""

import contextlib
import os
import resource
import signal
from pathlib import Path

from otel_lens.launch.processes import signals_of
from otel_lens.launch.signals import CATCHABLE

_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
#: Python ignores these as it starts, and keeps no record of what they were.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
#: Programs that start others with the signals ignored that they ignore themselves. Most runtimes do not.
_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh"}


class Inheritance:
    """A snapshot of this process. Take it before the agent changes anything."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
        ignored = {number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        self.ignored = ignored - (_IGNORED_BY_PYTHON - _ignored_by_parent_shell())

    def restore(self) -> None:
        """Gives this process the state of the snapshot. Signals that are pending then take effect."""
        for kind, limit in self._limits.items():
            if resource.getrlimit(kind) != limit:
                resource.setrlimit(kind, limit)
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def _ignored_by_parent_shell() -> set[int]:
    """Returns the signals that the parent ignores, if it is a shell."""
    parent = os.getppid()
    with contextlib.suppress(OSError):
        if Path(f"/proc/{parent}/exe").readlink().name in _SHELLS:
            return signals_of(parent, "SigIgn")
    return set()
