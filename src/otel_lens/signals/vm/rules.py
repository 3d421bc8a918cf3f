"""Rules on virtual machines."""

from collections.abc import Iterator, Mapping
from typing import Any

from otel_lens.lang import Translator, message
from otel_lens.model import Level
from otel_lens.model.culprits import (
    EvidenceValue,
    PathName,
    Term,
    WorkloadName,
)
from otel_lens.model.vm import is_vm
from otel_lens.semconv.process import CRASH, OOM_KILL
from otel_lens.semconv.vm import VM_CPU_WAIT, VM_DOWN
from otel_lens.signals.cpu.rules import WAIT_READS, long_waits
from otel_lens.signals.process.facts import Exit
from otel_lens.signals.vm.facts import VmEnd
from otel_lens.verdicts.phrases import phrases
from otel_lens.verdicts.rule import Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Window

#: VM managers. They end QEMU with SIGTERM both when its guest has powered off and when told to stop it.
_MANAGERS = ("libvirtd", "virtqemud", "qmeventd")
_STALLS = {
    "cpu_wait": message("{time:time} waiting for a CPU"),
    "reclaim": message("{time:time} freeing memory"),
    "major_faults": message("{time:time} in major page faults"),
    "disk": message("{time:time} in disk requests"),
}
_NOTABLE_S = 0.1
_MOST_PER_BATCH = 100

_DOWN = "The VM {vm} is down: "
_BEFORE = "; in its last minute it had {stalls:no stalls to speak of}."
_LOG = "Read the end of QEMU's stderr, which libvirt keeps in /var/log/libvirt/qemu"
_ENDS = {
    "cgroup_oom": Wording(
        _DOWN + "the kernel killed it at the memory limit of cgroup {cgroup}, {limit:size}" + _BEFORE,
        "Raise that limit (`hard_limit` in libvirt) well above the guest's memory, as QEMU needs some too.",
    ),
    "host_oom": Wording(
        _DOWN + "the kernel killed it when the host had no memory left for {trigger}" + _BEFORE,
        "Compare the guests' memory with `free -h`. Run fewer or smaller VMs here, or add memory or swap.",
    ),
    "crash": Wording(
        _DOWN + "QEMU crashed with {signal}" + _BEFORE, _LOG + ", and its stack with `coredumpctl debug`."
    ),
    "failed": Wording(_DOWN + "QEMU failed, with exit status {exit_code}" + _BEFORE, _LOG + "."),
    "killed": Wording(
        _DOWN + "{sender} sent QEMU {signal}" + _BEFORE,
        "If nobody meant to stop it, see what ran then with `journalctl --since -5min`. The guest did not "
        "shut down, so check its file systems.",
    ),
    "signalled": Wording(
        _DOWN + "QEMU got {signal}" + _BEFORE,
        "See whether its terminal was interrupted or closed, or its container stopped. The guest did not "
        "shut down, so check its file systems.",
    ),
    "managed": Wording(
        _DOWN + "its manager, {sender}, ended QEMU with {signal}" + _BEFORE,
        "Nothing to do if the guest powered off or was stopped on purpose; the manager's log says which.",
    ),
    "shutdown": Wording(
        _DOWN + "the guest powered off, or QEMU was told to quit" + _BEFORE,
        "Nothing to do if that was meant. If not, read the end of the guest's own log.",
    ),
}


def _cause(ended: Exit) -> tuple[str, str, Level]:
    """Returns why QEMU ended, the case that words it, and the level."""
    if ended.oom:
        return f"{ended.oom.scope}_oom", f"{ended.oom.scope}_oom", "warning"
    if ended.crashes:
        return "crash", "crash", "warning"
    if not ended.signal:
        return ("crash", "failed", "warning") if ended.code else ("shutdown", "shutdown", "ok")
    if ended.sender and ended.sender.name in _MANAGERS and ended.signal == "SIGTERM":
        return "killed", "managed", "ok"
    return "killed", "killed" if ended.sender else "signalled", "warning"


def _notable(lost: Mapping[str, float]) -> tuple[str, ...]:
    """Returns the kinds of stall that are long enough to mention, longest first."""
    return tuple(sorted((key for key in _STALLS if lost[key] >= _NOTABLE_S), key=lambda key: -lost[key]))


@phrases(VM_DOWN)
def _stalls(evidence: Mapping[str, Any], _: Translator) -> dict[str, object]:
    return {"stalls": tuple(_(_STALLS[key], time=evidence[key]) for key in _notable(evidence))}


@rule(VM_DOWN, probe="vm", reads=(VmEnd,), wording=_ENDS, per_batch=True, explained_by=(CRASH, OOM_KILL))
def vm_down(window: Window, _: Limits) -> Iterator[Finding]:
    for end in window.facts(VmEnd)[:_MOST_PER_BATCH]:
        ended, name = end.exit, WorkloadName.of(end.exit.owner.workload)
        cause, case, level = _cause(ended)
        lost = {key: end.stalls.get(key, 0) / 1e9 for key in _STALLS}
        evidence: dict[str, EvidenceValue] = {
            "vm": name,
            "cause": Term(cause),
            "exit_code": ended.code,
            "lifetime": ended.lifetime_ns / 1e9,
            "stalls": tuple(map(Term, _notable(lost))),
            **lost,
        }
        if ended.signal:
            evidence["signal"] = Term(ended.signal)
        if ended.sender:
            evidence["sender"] = ended.sender.culprit
        if ended.oom:
            evidence["trigger"] = ended.oom.trigger.culprit
            if ended.oom.cgroup is not None:
                evidence |= {"cgroup": PathName(ended.oom.cgroup, name.workloads), "limit": ended.oom.limit}
        culprit = (name, ended.sender.culprit) if ended.sender else (name,)
        yield Finding(level, case, culprit, evidence, (), owner=ended.owner, time_ns=ended.time_ns)


_WAITED = (
    "The VM {affected} waited for a host CPU for {wait_share:percent} of the time that its threads were "
    "ready to run, {took} in {slow} of {waits:#wait}, "
)
_WAITS = {
    "neighbour": Wording(
        _WAITED + "while {holder_share:mostly}{culprit:many other processes} held it.",
        "Pin its vCPUs to CPUs of their own (`virsh vcpupin`), move the other work away, or run fewer vCPUs "
        "on this host. Inside the guest, `top` shows the wait as `st`.",
    ),
    "own": Wording(
        _WAITED + "because its own threads fill the CPUs that it may use.",
        "If the guest should answer quickly, give it fewer vCPUs, or more host CPUs to run on.",
    ),
}


@rule(
    VM_CPU_WAIT,
    probe="cpu",
    reads=WAIT_READS,
    measure="The p99 of a VM's waits for a host CPU",
    caution="1ms",
    warning="10ms",
    wording=_WAITS,
    whole_life=False,
)
def vm_cpu_wait(window: Window, limits: Limits) -> list[Finding]:
    return long_waits(window, limits, is_vm)
