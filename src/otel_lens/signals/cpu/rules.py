"""Rules on waiting for a CPU: behind a neighbour, or behind a quota."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from otel_lens.model import Owner, Tally, Totals, Workload
from otel_lens.model.culprits import (
    PathName,
    Term,
)
from otel_lens.model.vm import is_vm
from otel_lens.semconv.cpu import CPU_THROTTLED, CPU_WAIT, WAIT
from otel_lens.semconv.resource import CGROUP, SLURM_JOB_ID, SLURM_SLUID
from otel_lens.signals.cpu.facts import CpuHeld, CpuThrottled, CpuUse
from otel_lens.signals.cpu.oversubscription_rules import OVERSUBSCRIBED, pool_loads
from otel_lens.verdicts.measures import (
    busy_ns,
    by_process,
    by_workload,
    culprits,
    grouped,
    tail,
    total,
)
from otel_lens.verdicts.rule import Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Window

#: A wait matters from this much in all, this much a second, and this share of the time ready to run.
_LEAST_WAIT_NS = 2 * 10**9
_LEAST_WAIT_A_SECOND_NS = 200_000_000
_LEAST_SHARE = 0.25

WAIT_READS = (WAIT, CpuHeld, CpuUse)

_WAITED = (
    "The threads of {affected} waited for a CPU for {wait_share:percent} of the time that they were ready to "
    "run, {took} in {slow} of {waits:#wait}, "
)
WAIT_WORDING = {
    "neighbour": Wording(
        _WAITED + "while {holder_share:mostly}{culprit:many other processes} held it.",
        "Move the other work to other CPUs with `taskset` or a cpuset, or lower its priority with `renice` "
        "or `cpu.weight`; in Kubernetes, raise this workload's CPU request. `top` shows what else runs.",
    ),
    "own": Wording(
        _WAITED + "because it fills its CPUs by itself.",
        "Nothing to do if this is a parallel job. If it should answer quickly, run fewer threads or "
        "processes at once, or give it more CPUs.",
    ),
}
_POOL = Wording(
    _WAITED + "behind its own pools.",
    "Make the pools smaller: set {variable} so that the threads of all its processes fit its CPUs.",
)


def _job(owner: Owner) -> str | None:
    """Returns the cgroup that a process shares with the rest of its job, or None if it is part of no job.

    Sessions cannot tell that: a build may start one for each action, and PostgreSQL does for each client. A
    service with a name of its own is never part of another's job.
    """
    workload = owner.workload
    cgroup = workload.resource.get(CGROUP, "/")
    in_slurm = SLURM_JOB_ID in workload.resource or SLURM_SLUID in workload.resource
    return cgroup if in_slurm or (workload.name == owner.executable and cgroup != "/") else None


@dataclass
class _Queued:
    """The time that one workload's threads were ready to run: waiting for a CPU, or on one."""

    waits: list[Tally]
    wait_ns: int
    run_ns: int = 0
    held: list[CpuHeld] = field(default_factory=list)

    @property
    def owner(self) -> Owner:
        """The process with nearly all of the wait, else the workload."""
        by_owner: Counter[Owner] = Counter()
        for tally in self.waits:
            by_owner[tally.owner] += tally.totals.busy_ns
        [(owner, wait_ns)] = by_owner.most_common(1)
        return owner if wait_ns >= 0.9 * self.wait_ns else Owner(owner.workload)


def _queued(window: Window, wanted: Callable[[Owner], bool], least_ns: float) -> dict[Workload, _Queued]:
    """Returns the workloads whose wanted processes waited `least_ns` or more.

    On a healthy host the first sum shows that there are none.
    """
    waits = window.tallies(WAIT)
    if busy_ns(waits) < least_ns:
        return {}
    found = {}
    for workload, own in grouped((t for t in waits if wanted(t.owner)), lambda t: t.owner.workload).items():
        if (wait_ns := busy_ns(own)) >= least_ns:
            found[workload] = _Queued(own, wait_ns)
    for use in window.facts(CpuUse) if found else ():
        if (queued := found.get(use.owner.workload)) and wanted(use.owner):
            queued.run_ns += use.user_ns + use.system_ns
    for held in window.facts(CpuHeld) if found else ():
        if (queued := found.get(held.owner.workload)) and wanted(held.owner):
            # A holder with no start time is not watched, and is never taken for part of the job.
            job = _job(held.holder) if held.holder.started and not held.own else None
            queued.held.append(replace(held, own=True) if job and job == _job(held.owner) else held)
    return found


def long_waits(window: Window, limits: Limits, wanted: Callable[[Owner], bool]) -> list[Finding]:
    """Returns a finding for each workload whose wanted processes wait long for a CPU, for much of their time.

    Waits that a quota caused do not count. A workload that mostly waits for itself is `ok`.
    """
    least_ns = max(_LEAST_WAIT_NS / window.whole_s, _LEAST_WAIT_A_SECOND_NS) * window.seconds
    findings = []
    for queued in _queued(window, wanted, least_ns).values():
        totals = total(queued.waits)
        slowest = tail(queued.waits, limits, window)
        if not slowest or not (level := limits.level(slowest.ns)):
            continue
        ready_ns = queued.wait_ns + queued.run_ns
        held_ns = sum(held.wait_ns for held in queued.held)
        own_ns = sum(held.wait_ns for held in queued.held if held.own)
        own = 2 * own_ns > held_ns
        if (held_ns if own else held_ns - own_ns) < max(least_ns, _LEAST_SHARE * ready_ns):
            continue
        holders = [
            Tally(WAIT, h.holder, {}, Totals(h.wait_ns, buckets=[])) for h in queued.held if h.own == own
        ]
        named = culprits(holders, by_process, by_workload)
        evidence = {
            **slowest.evidence,
            "waits": totals.count,
            "wait": queued.wait_ns / 1e9,
            "wait_share": queued.wait_ns / ready_ns,
            "own_share": own_ns / held_ns,
            "holder_share": named.share,
        }
        finding = Finding(level, "neighbour", named.names, evidence, queued.waits, owner=queued.owner)
        findings.append(replace(finding, level="ok", case="own") if own else finding)
    return findings


@rule(
    CPU_WAIT,
    probe="cpu",
    reads=WAIT_READS,
    measure="The p99 of a workload's waits for a CPU",
    caution="1ms",
    warning="10ms",
    wording={**WAIT_WORDING, "pool": _POOL},
    whole_life=False,
    time_parts=("runqueue",),
)
def cpu_wait(window: Window, limits: Limits) -> Iterator[Finding]:
    for finding in long_waits(window, limits, lambda owner: not is_vm(owner)):
        load = pool_loads(window).get(finding.tallies[0].owner.workload) if finding.case == "own" else None
        if load and load.ready_per_cpu >= OVERSUBSCRIBED:
            level = limits.level(1e9 * cast(float, finding.evidence["latency"])) or "caution"
            evidence = {**finding.evidence, "variable": Term(load.typical[-1].variable)}
            yield replace(finding, level=level, case="pool", evidence=evidence)
        else:
            yield finding


_THROTTLED = {
    "quota": Wording(
        "For {throttled_share:percent} of the time that the threads of {affected} were ready to run, they "
        "were held back by the CPU quota of cgroup {culprit}, which allows {quota:g} of the host's CPUs.",
        "Raise the quota (the CPU limit in Kubernetes, `--cpus` in Docker, `CPUQuota=` in systemd, else the "
        "cgroup's `cpu.max`), or run fewer threads. Moving other work away will not help.",
    ),
}


@rule(
    CPU_THROTTLED,
    probe="cpu",
    reads=(CpuThrottled, WAIT, CpuUse),
    measure="The percentage of a workload's ready time that a quota holds it back",
    caution=20,
    warning=50,
    wording=_THROTTLED,
    whole_life=False,
    time_parts=("runqueue",),
)
def cpu_throttled(window: Window, limits: Limits) -> Iterator[Finding]:
    by_cgroup: defaultdict[Workload, Counter[str]] = defaultdict(Counter)
    quotas = {}
    for held in window.facts(CpuThrottled):
        by_cgroup[held.owner.workload][held.cgroup] += held.wait_ns
        quotas[held.cgroup] = held.quota
    least_ns = _LEAST_WAIT_NS // 2
    for workload, queued in (_queued(window, lambda _: True, least_ns) if quotas else {}).items():
        throttled_ns = min(by_cgroup[workload].total(), queued.wait_ns)
        share = throttled_ns / (queued.wait_ns + queued.run_ns)
        if throttled_ns >= least_ns and (level := limits.level(100 * share)):
            [(cgroup, _)] = by_cgroup[workload].most_common(1)
            evidence = {"throttled": throttled_ns / 1e9, "throttled_share": share, "quota": quotas[cgroup]}
            culprit = PathName(cgroup, frozenset((workload,)))
            yield Finding(level, "quota", (culprit,), evidence, queued.waits, owner=queued.owner)
