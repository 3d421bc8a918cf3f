"""Tells a SIGKILL that took one process out of a workload from the teardown of a whole one."""

import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from otel_lens.model import Owner
from otel_lens.model.bounded import BoundedDict
from otel_lens.signals.process.exits import ExitedProcess
from otel_lens.signals.process.facts import Exit, Kill

#: Processes that are killed within this time of each other may be one teardown.
_TEARDOWN_NS = 1_500_000_000
_MOST_WAITING = 256


@dataclass(slots=True)
class _Suspect:
    kill: Kill
    #: The boot time of the exit.
    time_ns: int
    sender_pid: int | None
    #: Whether another process of its workload has since ended of its own accord.
    outlived: bool = False


class Kills:
    """Holds each kill back until it is known whether the victim's workload lived on."""

    def __init__(self) -> None:
        #: Whether all that is watched is one workload, as under `run`.
        self.one_workload = False
        self._suspects: list[_Suspect] = []
        #: By pid, when each process last killed a descendant. What else it kills then is part of that.
        self._clearing_up: BoundedDict[int, int] = BoundedDict(_MOST_WAITING)
        #: When a signal ended the command of `run`.
        self._command_ended_ns = 0

    def note(self, ended: ExitedProcess, fact: Exit | None) -> Kill | None:
        """Notes any exit. Returns a kill that need not wait: that of the command of `run`."""
        notice, ending = ended.notice, ended.notice.ending
        if not ending.signal and not notice.status & 0x7F:
            for suspect in self._suspects:
                victim = suspect.kill.exit.owner
                suspect.outlived |= victim.workload == ended.owner.workload and notice.start < suspect.time_ns
        elif self.one_workload and ended.launched and notice.status & 0x7F:
            self._command_ended_ns = notice.end
        if not fact or notice.status != signal.SIGKILL or fact.oom:
            return None
        if ending.signal != signal.SIGKILL:
            kill = Kill(fact, "unknown")
        else:
            kill = Kill(fact, "sent" if fact.sender else "kernel" if ending.by_kernel else "itself")
        if self.one_workload and fact.launched:
            return kill
        if ending.by_ancestor:
            if ended.sender_pid:
                self._clearing_up[ended.sender_pid] = notice.end
        elif kill.by != "unknown" and len(self._suspects) < _MOST_WAITING:
            self._suspects.append(_Suspect(kill, notice.end, ended.sender_pid))
        return None

    def due(self, now_ns: int, running: Callable[[], Iterable[Owner]], *, last: bool) -> Iterator[Kill]:
        """Yields the kills that their workloads have survived. `running` gives the living processes."""
        ripe = [one for one in self._suspects if last or now_ns - one.time_ns >= _TEARDOWN_NS]
        self._suspects = [one for one in self._suspects if not last and now_ns - one.time_ns < _TEARDOWN_NS]
        alive = list(running()) if ripe and not self.one_workload else []
        for one in ripe:
            if abs(self._clearing_up.get(one.sender_pid or 0, 0) - one.time_ns) < _TEARDOWN_NS:
                continue
            if self.one_workload:
                lives_on = abs(self._command_ended_ns - one.time_ns) >= _TEARDOWN_NS
            else:
                workload = one.kill.exit.owner.workload
                lives_on = one.outlived or any(
                    other.workload == workload and other.started < one.time_ns for other in alive
                )
            if lives_on:
                yield one.kill
