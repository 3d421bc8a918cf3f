"""The signal state, resource limits and descriptors that `run` started with, which are its command's."""

import contextlib
import os
import resource
import signal
import stat
from collections.abc import Container, Iterator
from pathlib import Path

from otel_lens.launch.processes import parent_of, signals_of
from otel_lens.launch.signals import CATCHABLE

_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
#: Python ignores these as it starts, and keeps no record of what they were.
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
#: Programs that start others with the signals ignored that they ignore themselves. Most runtimes do not.
_FAITHFUL = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh", "systemd"}
#: By these, systemd says which process its sockets and its watchdog are for.
_PID_VARIABLES = ("LISTEN_PID", "WATCHDOG_PID", "SYSTEMD_EXEC_PID")


class Inheritance:
    """A snapshot of this process. Take it before the agent changes anything."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
        ignored = {number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        self.ignored = ignored - (_IGNORED_BY_PYTHON - _ignored_by_starter())
        self._channels = list(_inherited_channels())

    def restore(self) -> None:
        """Gives this process the state of the snapshot. Signals that are pending then take effect."""
        for kind, limit in self._limits.items():
            if resource.getrlimit(kind) != limit:
                resource.setrlimit(kind, limit)
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def release(self, kept: Container[int]) -> None:
        """Lets go of the inherited pipes and sockets, so that their far ends see the command close them."""
        with open(os.devnull, "r+b") as nothing:
            for fd in self._channels:
                if fd not in kept:
                    os.dup2(nothing.fileno(), fd)


def readdressed(environment: dict[str, str]) -> dict[str, str]:
    """Returns the environment for a child of `run`, with its own pid where that of `run` was."""
    meant = [name for name in _PID_VARIABLES if environment.get(name) == str(os.getppid())]
    return environment | dict.fromkeys(meant, str(os.getpid()))


def _inherited_channels() -> Iterator[int]:
    """Yields the descriptors of pipes and sockets. Files are left out: closing one would drop its locks."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.get_inheritable(fd) and stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                yield fd


def _ignored_by_starter() -> set[int]:
    """Returns the signals that the parent ignores, if it hands them on. `sudo` hands on its own parent's."""
    parent = os.getppid()
    with contextlib.suppress(OSError):
        while (name := Path(f"/proc/{parent}/comm").read_bytes()) == b"sudo\n":
            parent = parent_of(parent)
        # A script's process has the script's name, and only root may read another user's `exe`.
        if os.fsdecode(name).strip() in _FAITHFUL or Path(f"/proc/{parent}/exe").readlink().name in _FAITHFUL:
            return signals_of(parent, "SigIgn")
    return set()
