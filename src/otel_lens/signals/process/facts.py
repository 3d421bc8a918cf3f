"""What the `process` probe knows beyond its tallies."""

from dataclasses import dataclass
from typing import Literal

from otel_lens.model.culprits import ProcessName
from otel_lens.model.owner import Owner, SpanRef

CRASH_SIGNALS = frozenset(("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGSYS", "SIGTRAP"))
#: How long a crash counts towards a loop.
LOOP_S = 300


@dataclass(frozen=True, slots=True)
class Sender:
    """The process that sent a signal or set off the OOM killer. It may be one that is not watched."""

    name: str
    #: None outside the agent's pid namespace.
    pid: int | None

    @property
    def culprit(self) -> ProcessName:
        """How a verdict names it. Its workload is unknown, so only its pid can tell whose it is."""
        return ProcessName(f"{self.name} (pid {self.pid})" if self.pid else self.name, pid=self.pid)


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    """The circumstances of an OOM kill."""

    #: The process whose allocation failed.
    trigger: Sender
    #: The last part of the path of the cgroup that ran out, and its limit. None if the host did.
    cgroup: str | None = None
    limit: int = 0

    @property
    def scope(self) -> str:
        return "host" if self.cgroup is None else "cgroup"


@dataclass(frozen=True, slots=True)
class Exit:
    """The end of a process. Rules are given one only for a crash, a SIGKILL or the end of a QEMU."""

    owner: Owner
    time_ns: int
    lifetime_ns: int
    #: 128+N for signal N.
    code: int
    #: The signal that ended it, else the last that asked it to end.
    signal: str | None = None
    #: Who sent that signal. None if it was the kernel or the process itself.
    sender: Sender | None = None
    oom: OutOfMemory | None = None
    peak_size: int = 0
    #: Its program's crashes within LOOP_S, this one included. 0 if it did not crash.
    crashes: int = 0
    #: The application's span in which it crashed, else that in which it was started.
    span: SpanRef | None = None
    arguments: tuple[str, ...] = ()
    #: Whether it is the command that `run` launched.
    launched: bool = False
    #: Whether it never called exec, and whether it led a session. These tell a daemon from its launchers.
    forked: bool = False
    session_leader: bool = False


@dataclass(frozen=True, slots=True)
class Kill:
    """A SIGKILL that ended the command of `run`, or one process of a workload that lived on."""

    exit: Exit
    #: `sent` means by another process, which is the exit's `sender`.
    by: Literal["sent", "itself", "kernel", "unknown"]


@dataclass(frozen=True, slots=True)
class Headroom:
    """The memory limit that a process would meet first, and the bytes that are left beneath it."""

    room: int
    limit: int
    #: The last part of the path of the cgroup that has the limit. None for the host's memory.
    cgroup: str | None = None


@dataclass(frozen=True, slots=True)
class Growth:
    """A process whose memory has climbed for a whole period, with no fall."""

    owner: Owner
    resident: int
    #: Bytes a second.
    rate: float
    period_ns: int
    headroom: Headroom
