"""Rules on how processes end, and on memory that will end one."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from otel_lens.model import Level
from otel_lens.model.culprits import (
    CommandName,
    EvidenceValue,
    Name,
    PathName,
    ProcessName,
    Term,
    WorkloadName,
)
from otel_lens.semconv.process import CRASH, CRASH_LOOP, KILLED, MEMORY_GROWTH, OOM_KILL
from otel_lens.signals.process.facts import LOOP_S, Exit, Growth, Kill
from otel_lens.verdicts.measures import grouped
from otel_lens.verdicts.rule import Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Window


def _program(ended: Exit) -> str:
    return ended.owner.executable or ""


def _subject(ended: Exit) -> str:
    """Returns the subject of an exit's incident.

    A program that keeps dying in one way is one incident. The command of `run` gets its own, so that its end
    is always reported.
    """
    return f"{_program(ended)} {ended.signal} {ended.launched}"


def _grouped_exits(
    window: Window, wanted: Callable[[Exit], object], subject: Callable[[Exit], str]
) -> list[list[Exit]]:
    """Returns the wanted exits, oldest first, grouped by workload and subject."""
    groups: dict[object, list[Exit]] = {}
    for ended in filter(wanted, window.facts(Exit)):
        groups.setdefault((ended.owner.workload, subject(ended)), []).append(ended)
    return list(groups.values())


def _finding(level: Level, case: str, ended: Exit, *others: Name, **evidence: EvidenceValue) -> Finding:
    """Returns a finding on an exit. Its culprits are the process that ended, then `others`."""
    owner = ended.owner
    victim = ProcessName.of(owner)
    evidence |= {
        "victim": victim,
        "executable": CommandName(owner.executable or owner.workload.name, victim.workloads),
        "signal": Term(ended.signal or ""),
        "lifetime": ended.lifetime_ns / 1e9,
    }
    if ended.arguments:
        evidence["arguments"] = tuple(CommandName(text, victim.workloads) for text in ended.arguments)
    return Finding(
        level,
        case,
        (victim, *(other for other in others if other.text != victim.text)),
        evidence,
        (),
        subject=_subject(ended),
        at_once=True,
        owner=owner,
        parent=ended.span,
        time_ns=ended.time_ns,
    )


_CRASHED = "The process {victim} crashed after {lifetime:time}: "
_DEBUG = (
    "Get the stack with `coredumpctl debug {executable:shell}`, or run it again under `gdb --args`; for "
    "Python, set PYTHONFAULTHANDLER=1."
)
_CRASHES = {
    "bad_address": Wording(_CRASHED + "it used memory that it must not ({signal}).", _DEBUG),
    "bus_error": Wording(
        _CRASHED + "it used mapped memory that has nothing behind it ({signal}).",
        "See whether shared memory is full with `df -h /dev/shm` where it runs (`--shm-size` in Docker), and "
        "whether a file that it maps was cut short or replaced in place.",
    ),
    "bad_instruction": Wording(
        _CRASHED + "it ran an instruction that this CPU lacks, or a trap ({signal}).",
        "Compare the CPU that it was built for with the flags in `lscpu`. " + _DEBUG,
    ),
    "aborted": Wording(
        _CRASHED + "it aborted itself ({signal}).",
        "Read the last lines of its stderr, which usually name the failed check or the exception. " + _DEBUG,
    ),
    "forbidden_call": Wording(
        _CRASHED + "it made a system call that its seccomp filter forbids ({signal}).",
        "Find the call with `journalctl _AUDIT_TYPE=1326` or `strace -f`, and allow it in the profile.",
    ),
    "sent": Wording(
        _CRASHED + "{sender} sent it {signal}.",
        "Read the log of {sender}: a watchdog does this to a process that has stopped answering.",
    ),
    "other": Wording(_CRASHED + "it got {signal}.", _DEBUG),
}
_CRASH_CASES = {
    "SIGSEGV": "bad_address",
    "SIGBUS": "bus_error",
    "SIGILL": "bad_instruction",
    "SIGABRT": "aborted",
    "SIGSYS": "forbidden_call",
}


@rule(CRASH, probe="process", reads=(Exit,), wording=_CRASHES, whole_life=False, explains=(CRASH_LOOP,))
def crash(window: Window, _: Limits) -> Iterator[Finding]:
    for first, *_others in _grouped_exits(window, lambda ended: ended.crashes, _subject):
        if first.sender:
            yield _finding("warning", "sent", first, first.sender.culprit, sender=first.sender.culprit)
        else:
            yield _finding("warning", _CRASH_CASES.get(first.signal or "", "other"), first)


_LOOPS = {
    "loop": Wording(
        "The program {executable} has crashed {crashes:,} times within {period:time}, last as {victim}, with "
        "{signal} after {lifetime:time}.",
        "Restarting does not cure it, so look at what changed: its version, settings or input. " + _DEBUG,
    ),
}


@rule(
    CRASH_LOOP,
    probe="process",
    reads=(Exit,),
    measure=f"One program's crashes within {LOOP_S} s",
    warning=3,
    wording=_LOOPS,
    whole_life=False,
)
def crash_loop(window: Window, limits: Limits) -> Iterator[Finding]:
    for *_, last in _grouped_exits(window, lambda ended: ended.crashes, _program):
        if level := limits.level(last.crashes):
            finding = _finding(level, "loop", last, crashes=last.crashes, period=float(LOOP_S))
            yield replace(finding, subject=_program(last))


_KILLED = "The kernel killed {victim} because "
_OOM = {
    "cgroup": Wording(
        _KILLED + "cgroup {cgroup} was at its memory limit of {limit:size} when {trigger} asked for more.",
        "Raise the limit (the memory limit in Kubernetes, `--memory` in Docker, `--mem` in Slurm, else the "
        "cgroup's `memory.max`), or use less: smaller batches, fewer workers. Files in /dev/shm count too.",
    ),
    "host": Wording(
        _KILLED + "the host had no memory left that {trigger} could use.",
        "`journalctl -k -g 'oom|Out of memory'` has the kill, with who held the memory. Give those workloads "
        "memory limits, move some away, or add memory. If it says CONSTRAINT_CPUSET or "
        "CONSTRAINT_MEMORY_POLICY, only some NUMA nodes were full: widen `cpuset.mems` or `--membind`.",
    ),
}


@rule(OOM_KILL, probe="process", reads=(Exit,), wording=_OOM, whole_life=False)
def oom_kill(window: Window, _: Limits) -> Iterator[Finding]:
    for victims in _grouped_exits(window, lambda ended: ended.oom, _subject):
        first = max(victims, key=lambda ended: ended.peak_size)
        oom = first.oom
        assert oom
        itself = oom.trigger.pid is not None and oom.trigger.pid == first.owner.pid
        trigger = ProcessName.of(first.owner) if itself else oom.trigger.culprit
        evidence: dict[str, EvidenceValue] = {
            "scope": Term(oom.scope),
            "peak_size": first.peak_size,
            "victims": len(victims),
        }
        if oom.cgroup is not None:
            evidence |= {
                "cgroup": PathName(oom.cgroup, frozenset((first.owner.workload,))),
                "limit": oom.limit,
            }
        yield _finding("warning", oom.scope, first, trigger, trigger=trigger, **evidence)


_KILLS = {
    "sent": Wording(
        "The process {victim} was killed with {signal} by {sender}, after {lifetime:time}.",
        "It could log nothing, so ask the sender: read the log of {sender}. Watchdogs, job schedulers, "
        "systemd-oomd and earlyoom do this at a limit on time or memory.",
    ),
    "itself": Wording(
        "The process {victim} sent {signal} to itself, after {lifetime:time}.",
        "Read the last lines of its log. A launcher may do this to pass on the way that its child ended.",
    ),
    "kernel": Wording(
        "The process {victim} was killed with {signal} by the kernel, after {lifetime:time}.",
        "Look for a limit on CPU time with `ulimit -t`, and read `journalctl -k`.",
    ),
    "unknown": Wording(
        "The process {victim} was killed with {signal} after {lifetime:time}, by a sender that was not seen.",
        "Run `otel-lens check` to see whether this kernel shows senders, and read `journalctl -k`.",
    ),
}


@rule(KILLED, probe="process", reads=(Kill,), wording=_KILLS, whole_life=False)
def killed(window: Window, _: Limits) -> Iterator[Finding]:
    alike = grouped(window.facts(Kill), lambda kill: (kill.exit.owner.workload, _subject(kill.exit)))
    for first, *_others in alike.values():
        if sender := first.exit.sender:
            yield _finding("warning", "sent", first.exit, sender.culprit, sender=sender.culprit)
        else:
            yield _finding("warning", first.by, first.exit)


_CLIMBED = (
    "The memory of {culprit} has climbed by {rate:size} a second for {period:time}, to {resident:size}: "
)
_FIND_LEAK = (
    "Find what it keeps: a cache or list that only grows, or a leak (`tracemalloc` or memray for Python, "
    "heaptrack for native code)."
)
_GROWTH = {
    "cgroup": Wording(
        _CLIMBED + "at that rate cgroup {cgroup} meets its limit of {limit:size} in {time_left:time}.",
        _FIND_LEAK + " If it needs that much, raise the limit.",
    ),
    "host": Wording(
        _CLIMBED + "at that rate the host has no memory left in {time_left:time}.",
        _FIND_LEAK + " If it needs that much, add memory or move other work away.",
    ),
}
_MOST_NAMED = 3


@rule(
    MEMORY_GROWTH,
    probe="process",
    reads=(Growth,),
    measure="The time left until a process that keeps growing meets its memory limit",
    caution="10m",
    warning="1m",
    falling=True,
    wording=_GROWTH,
    whole_life=False,
)
def memory_growth(window: Window, limits: Limits) -> Iterator[Finding]:
    newest = next(filter(None, (tick.facts(Growth) for tick in reversed(window.ticks()))), [])
    # Workers that leak alike share a limit, and meet it sooner than any one of them would.
    for together in grouped(newest, lambda one: (one.owner.workload, one.headroom.cgroup)).values():
        fastest, *others = sorted(together, key=lambda one: -one.rate)
        rate, headroom = sum(one.rate for one in together), fastest.headroom
        if not (level := limits.level(headroom.room / rate * 1e9)):
            continue
        growing = [fastest, *(one for one in others if 10 * one.rate >= fastest.rate)]
        workload = fastest.owner.workload
        evidence: dict[str, EvidenceValue] = {
            "rate": round(sum(one.rate for one in growing)),
            "period": fastest.period_ns / 1e9,
            "resident": sum(one.resident for one in growing),
            "processes": len(growing),
            "time_left": headroom.room / rate,
            "limit": headroom.limit,
        }
        if headroom.cgroup is not None:
            evidence["cgroup"] = PathName(headroom.cgroup, frozenset((workload,)))
        few = len(growing) <= _MOST_NAMED
        culprit = [ProcessName.of(one.owner) for one in growing] if few else [WorkloadName.of(workload)]
        case = "host" if headroom.cgroup is None else "cgroup"
        yield Finding(level, case, tuple(culprit), evidence, (), at_once=True, owner=fastest.owner)
