"""Gives the command the signals and the terminal that it would have in the place of `run`.

Whoever started `run` addresses it by its pid and its process group. A signal to the pid is passed on. One to
the group is not, since the command is in the group too, with one exception: if `run` leads its group, the
command would have led it, so a group that the command leads counts as part of the same job.
"""

import contextlib
import os
import select
import signal
import time
from collections import Counter

from otel_lens.launch.keeper import Keeper
from otel_lens.launch.processes import is_stopped, members, start_helper
from otel_lens.launch.signals import Inbox, Received, send
from otel_lens.launch.terminal import Terminal
from otel_lens.launch.witness import Witness

_NEEDS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH, *_NEEDS_TERMINAL)
#: How long a sender has to reach the witnesses too. systemd and Slurm signal a job's processes one by one.
_GRACE_S = 0.05
#: How often to look for what no signal announces: a command's new group, or `fg` on a running job.
_POLL_S = 0.25
#: Bounds the wait for a pause in a flood of signals.
_MOST_ROUNDS = 8


class Relay:
    """Make it with all signals blocked, and while this process is small, since it forks its helpers."""

    def __init__(self) -> None:
        self._pid = 0
        self._group = os.getpgrp()
        self._leading = self._group == os.getpid()
        self._keeper = Keeper(self._leading)
        #: The witness for a group that the command leads. It waits in ours until there is one.
        self._follower = Witness()
        self._following = False
        if self._leading:
            self._follower.started(start_helper(self._follower.serve, self._follower.far_end))
        self._inbox, self._terminal = Inbox(), Terminal()
        self._pipeline = False

    def adopt(self, pid: int) -> None:
        """Gives the command its group, the terminal, and the signals that came before it existed.

        It must be forked, with its signals blocked, and not yet executed. It leads a group if it would alone,
        except in a pipeline, where it stays in ours to share the terminal with the other programs.
        """
        self._pid = pid
        self._keeper.introduce(pid)
        known = {pid, os.getpid(), self._keeper.witness.pid, self._follower.pid}
        self._pipeline = self._leading and bool(members(self._group) - known)
        if self._leading and not self._pipeline:
            os.setpgid(pid, pid)
            self._terminal.hand_over(self._group, pid)
        for one in self._gather()[0]:
            one.send_to(pid)

    def serve(self) -> None:
        """Relays until the command has exited, and then takes the terminal back."""
        while True:
            self._follow()
            before = self._state()
            if before and before.si_code != os.CLD_STOPPED:
                break
            self._relay()
            if (state := self._state()) != before:
                continue
            if state:
                self._stop_too(state.si_status)
            self._wait()
        self._relay()
        if self._terminal.hand_over(self._pid, self._group) and self._pipeline and self._following:
            send(-self._group, signal.SIGCONT)  # one of them may have just asked for it

    def close(self) -> None:
        """Ends the helpers."""
        self._keeper.close()
        self._follower.close()
        if self._follower.pid:
            os.waitpid(self._follower.pid, 0)

    def _state(self) -> os.waitid_result | None:
        """Returns how the command stopped or ended, or None while it runs."""
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)

    def _wait(self) -> None:
        """Waits for a signal, or until the command has made a group to `_follow`."""
        witnesses = [witness for witness in (self._keeper.witness, self._follower) if witness.alive]
        sources: list[Inbox | Witness] = [self._inbox, *witnesses]
        while not select.select(sources, [], [], None if self._settle_terminal() else _POLL_S)[0]:
            if not self._following and os.getpgid(self._pid) == self._pid:
                return

    def _settle_terminal(self) -> bool:
        """Gives the terminal to the command if that is due. Returns False if it must look again."""
        if not (self._leading and self._terminal):
            return True
        return self._following and (self._pipeline or self._terminal.hand_over(self._group, self._pid))

    def _follow(self) -> None:
        """Moves a witness into the command's group, once that is a second group of this job."""
        if self._following or not self._leading or os.getpgid(self._pid) != self._pid:
            return
        with contextlib.suppress(OSError):  # the command may have begun a session instead
            os.setpgid(self._follower.pid, self._pid)
            self._follower.take()
            self._following = True
        if self._following and self._pipeline and any(map(is_stopped, members(self._pid))):
            self._lend_terminal()

    def _gather(self) -> tuple[list[Received], Counter[Received], Counter[Received]]:
        """Returns the signals that came to `run`, to its group, and to the follower's group."""
        own = self._take()
        ours: Counter[Received] = Counter()
        theirs: Counter[Received] = Counter()
        for turn in range(_MOST_ROUNDS):
            ours.update(self._keeper.witness.take())
            theirs.update(self._follower.take() if self._follower.alive else ())
            seen = (*own, *ours, *theirs)
            if not turn and any(one.number != signal.SIGCHLD and one.sender for one in seen):
                time.sleep(_GRACE_S)
                own += self._take()
            elif late := self._take():
                own += late
            else:
                break
        return own, ours, theirs

    def _take(self) -> list[Received]:
        """Returns the pending signals, without those that are about `run` itself."""
        return [
            one
            for one in self._inbox.take()
            if one.sender not in (os.getpid(), self._keeper.pid)
            and not (one.number in (signal.SIGCHLD, signal.SIGXCPU) and one.code > 0)
        ]

    def _relay(self) -> None:
        own, ours, theirs = self._gather()
        if not self._following:
            for one in filter(self._may_hide_another, list(ours)):
                own = [other for other in own if other != one]
                one.send_to(self._pid)
            theirs = ours.copy()
        for one in list(theirs - ours):
            if one.from_kernel and one.number in _FROM_TERMINAL:
                self._share(one.number)
        for one in own:
            if theirs[one]:
                theirs[one] -= 1
            elif ours[one]:
                self._repeat(one)
            else:
                self._resuming(one)
                one.send_to(self._pid)

    def _may_hide_another(self, one: Received) -> bool:
        """Returns whether a signal to our group, which the command has left, may also have come to our pid.

        A parent such as `timeout` signals both, and the kernel merges the two unless they are real-time.
        """
        from_parent = one.sender == os.getppid() and not one.from_kernel
        return from_parent and one.number < signal.SIGRTMIN and os.getpgid(self._pid) != self._group

    def _repeat(self, one: Received) -> None:
        """Gives the command's group a signal that ours got."""
        if (
            one.from_kernel
            and one.number in _NEEDS_TERMINAL
            and self._terminal.hand_over(self._pid, self._group)
        ):
            send(-self._group, signal.SIGCONT)
        else:
            self._resuming(one)
            send(-self._pid, one.number)

    def _share(self, number: int) -> None:
        """Acts on a signal that the terminal gave only to the command's group."""
        if not (number in _NEEDS_TERMINAL and self._lend_terminal()) and self._pipeline:
            send(-self._group, number)

    def _resuming(self, one: Received) -> None:
        if one.number == signal.SIGCONT and self._following and not self._pipeline:
            self._terminal.hand_over(self._group, self._pid)

    def _lend_terminal(self) -> bool:
        """Lets the command's group go on with the terminal, if the job has it. Returns whether it has."""
        if lent := self._terminal.hand_over(self._group, self._pid):
            send(-self._pid, signal.SIGCONT)
        return lent

    def _stop_too(self, number: int) -> None:
        """Stops `run` by the signal that stopped the command, so that its parent sees the job stop."""
        if self._following and number in _NEEDS_TERMINAL and self._lend_terminal():
            return
        with self._keeper.waking():
            if signal.SIGCONT not in signal.sigpending():  # to stop would discard it
                signal.raise_signal(number)
                signal.pthread_sigmask(
                    signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                )
        if self._following and signal.SIGCONT not in signal.sigpending() and number != signal.SIGSTOP:
            # The kernel lets no terminal stop a job that has no shell to resume it.
            time.sleep(_GRACE_S)
            send(-self._pid, signal.SIGCONT)
