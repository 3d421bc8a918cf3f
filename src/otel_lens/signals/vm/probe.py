"""Names QEMU processes after their guests, and reports how they end.

It has no C: the core sends their command lines, and the `process` probe their exits.
"""

import re
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from otel_lens.model import Batch, Owner, Reading
from otel_lens.model.text import decode, printable
from otel_lens.model.vm import QEMU
from otel_lens.semconv import block, cpu, memory, vm
from otel_lens.semconv.resource import VM_NAME
from otel_lens.sensor.probe import Probe
from otel_lens.signals.process.facts import Exit
from otel_lens.signals.vm.facts import VmEnd

LONGEST_NAME = 64
#: The most guest names in use at once. A name is in use until its series have expired.
MOST_NAMES = 500
#: Past the first number, a cgroup that already has the second gets no more, so that others still can.
_OPEN_TO_ALL, _SMALL_SHARE = 375, 25
_NAME_KEPT_S = 600
_LAST_MINUTE_NS = 60 * 10**9
_STALLS = {
    cpu.WAIT: "cpu_wait",
    memory.RECLAIM: "reclaim",
    memory.MAJOR_FAULT: "major_faults",
    block.REQUEST: "disk",
}
_QUESTIONS = {"-h", "-help", "-version", "help", "?"}


def guest_name(arguments: list[str]) -> str:
    """Returns the name in `-name NAME` or `-name guest=NAME,debug-threads=on`, or an empty string.

    A comma in a name is written twice. If several names are given, the last counts.
    """
    name = ""
    for value in _values(arguments, "-name"):
        for place, option in enumerate(re.findall(r"(?:,,|[^,])+", value)):
            if option.startswith("guest=") or (place == 0 and "=" not in option):
                name = option.removeprefix("guest=").replace(",,", ",")
    return printable(name[:LONGEST_NAME])[:LONGEST_NAME]


def _values(arguments: list[str], *options: str) -> list[str]:
    return [value for option, value in pairwise(arguments) if option in options]


def _runs_a_machine(arguments: list[str], named: bool) -> bool:
    """Returns whether QEMU runs a guest. libvirt, for one, starts nameless QEMUs only to query them."""
    empty = any(value.partition(",")[0] == "none" for value in _values(arguments, "-machine", "-M"))
    return named or not (empty or _QUESTIONS.intersection(arguments))


@dataclass(slots=True)
class _Machine:
    owner: Owner
    daemonizes: bool
    #: Each tick's stalls, by the probe's own clock.
    stalls: deque[tuple[int, Counter[str]]] = field(default_factory=deque)


class GuestNames:
    """The guest names in use, of which no one tenant can take all."""

    def __init__(self) -> None:
        #: Each name's first tenant, and when it was last in use.
        self._names: dict[str, tuple[str, float]] = {}

    def admit(self, name: str, tenant: str) -> bool:
        """Marks a name as in use, and returns False if there is no room for it."""
        now = time.monotonic()
        if name not in self._names:
            self._names = {known: use for known, use in self._names.items() if now - use[1] < _NAME_KEPT_S}
            used, held = len(self._names), sum(holder == tenant for holder, _ in self._names.values())
            if used >= MOST_NAMES or (used >= _OPEN_TO_ALL and held >= _SMALL_SHARE):
                return False
            self._names[name] = tenant, now
        self.renew([name])
        return True

    def renew(self, names: Iterable[str]) -> None:
        """Notes that these names are still in use."""
        for name in self._names.keys() & names:
            self._names[name] = self._names[name][0], time.monotonic()


class VmProbe(Probe):
    name = "vm"
    reads_probes = ("cpu", "process")

    def start(self) -> None:
        shared = self.shared
        self._machines: dict[tuple[int | None, int], _Machine] = {}
        self._names = GuestNames()
        self._now_ns = 0
        for slot, executable in enumerate(QEMU):
            shared.kernel.state.commands[slot] = int.from_bytes(executable.encode(), "little")
        named = shared.kernel.core.layouts.named
        shared.notices.subscribe(
            named("lens_notice").NOTICE_COMMAND_LINE, named("lens_command_line"), self._arrive
        )

    def collect(self, batch: Batch) -> None:
        self._now_ns += batch.duration_ns
        if not self._machines:
            return
        self._note_stalls(batch)
        up = {}
        for ended in [fact for fact in batch.facts if isinstance(fact, Exit)]:
            machine = self._machines.pop(_key(ended.owner), None)
            # To become a daemon, QEMU forks, starts a session and forks again.
            if machine and ended.forked == machine.daemonizes and not (ended.forked and ended.session_leader):
                batch.facts.append(VmEnd(ended, sum((lost for _, lost in machine.stalls), Counter())))
                up[ended.owner.workload] = 0
        up |= {machine.owner.workload: 1 for machine in self._machines.values()}
        batch.readings += [Reading(vm.UP, workload, {}, value) for workload, value in up.items()]
        self._names.renew(workload.name for workload in up)
        self._forget_vanished()

    def _arrive(self, notice: Any) -> None:
        words = bytes(notice.text)[: notice.size].split(b"\0")[1:]
        arguments = [decode(word[1:] if word.startswith(b"--") else word) for word in words]
        name = guest_name(arguments)
        if name and self._names.admit(name, self.shared.owners[notice.owner].workload.tenant):
            self.shared.owners.name_vm(notice.owner, name)
        elif name:
            self.shared.losses.add(self.name, "names_full")
        owner = self.shared.owners[notice.owner]
        if _runs_a_machine(arguments, bool(name) or VM_NAME in owner.workload.resource):
            machine = self._machines.setdefault(_key(owner), _Machine(owner, "-daemonize" in arguments))
            machine.owner = owner  # it may have moved to another cgroup

    def _note_stalls(self, batch: Batch) -> None:
        for tally in batch.tallies:
            if tally.event in _STALLS and (machine := self._machines.get(_key(tally.owner))):
                stalls = machine.stalls
                if not stalls or stalls[-1][0] != self._now_ns:
                    stalls.append((self._now_ns, Counter()))
                stalls[-1][1][_STALLS[tally.event]] += tally.totals.busy_ns
        for machine in self._machines.values():
            while machine.stalls and self._now_ns - machine.stalls[0][0] >= _LAST_MINUTE_NS:
                machine.stalls.popleft()

    def _forget_vanished(self) -> None:
        """Forgets the machines whose exit was lost, or whose process has become another program."""
        for key in [key for key in self._machines if key[0]]:
            current = self.shared.owners.of_pid(key[0] or 0)
            if (
                not current
                or _key(current) != key
                or current.executable != self._machines[key].owner.executable
            ):
                del self._machines[key]


def _key(owner: Owner) -> tuple[int | None, int]:
    return owner.pid, owner.started


PROBE = VmProbe
