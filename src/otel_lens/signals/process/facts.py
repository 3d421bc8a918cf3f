"""What the `process` probe knows beyond its tallies."""

import signal
from dataclasses import dataclass

from otel_lens.model.owner import Owner, SpanRef

CRASH_SIGNALS = frozenset(("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGSYS", "SIGTRAP"))
#: How long a crash counts towards a loop.
LOOP_S = 300

_SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}


def signal_name(number: int) -> str:
    return _SIGNAL_NAMES.get(number) or f"SIG{number}"


@dataclass(frozen=True, slots=True)
class Sender:
    """A process that need not be watched."""

    name: str
    #: None outside the agent's pid namespace.
    pid: int | None

    @property
    def label(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.pid else self.name


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    #: Whose allocation failed.
    trigger: Sender
    #: The last part of the path of the cgroup that ran out, and its limit. None if the host did.
    cgroup: str | None = None
    limit: int = 0

    @property
    def scope(self) -> str:
        return "host" if self.cgroup is None else "cgroup"


@dataclass(frozen=True, slots=True)
class Exit:
    """The end of a process. It is a fact only for a crash, a SIGKILL or a QEMU."""

    owner: Owner
    time_ns: int
    lifetime_ns: int
    #: 128+N for signal N.
    code: int
    #: The signal that ended it, else the last that asked it to end.
    signal: str | None = None
    #: Of that signal, unless it was the kernel or the process itself.
    sender: Sender | None = None
    oom: OutOfMemory | None = None
    peak_size: int = 0
    #: Its program's crashes within LOOP_S, this one included. 0 if it did not crash.
    crashes: int = 0
    #: The application's span in which it crashed, else that in which it was started.
    span: SpanRef | None = None
    arguments: tuple[str, ...] = ()
    #: It is the command of `run`.
    launched: bool = False
    #: It never called exec; and it led a session. These tell a daemon from the processes that launch it.
    forked: bool = False
    session_leader: bool = False
