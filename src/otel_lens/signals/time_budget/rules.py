"""The rule that says why one application span was slow."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from otel_lens.lang import Translator, message
from otel_lens.model import Level, Verdict, Workload
from otel_lens.model.culprits import (
    DeviceName,
    EvidenceValue,
    Name,
    PathName,
    PeerName,
    Term,
)
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv.time_budget import TIME_BUDGET
from otel_lens.signals.time_budget.facts import SlowSpan
from otel_lens.verdicts.phrases import phrases, quoted_step, step_evidence
from otel_lens.verdicts.rule import DECLARED, Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Window

#: The most verdicts in one batch, which is a second: for one workload, and in all.
MOST_A_WORKLOAD, MOST = 20, 50

_CAUSES = {
    "runqueue": Wording(
        "Waiting for a free CPU takes",
        "Give the service more CPUs or a higher CPU limit, or run fewer busy threads beside it; "
        "`top -H` shows who has the CPUs.",
    ),
    "disk": Wording(
        "Waiting for the disk ({culprit:files}) takes",
        "Read or sync less in this span, cache what it reads, or move the data to a faster disk; "
        "`iostat -x 1` shows how busy the disk is.",
    ),
    "network": Wording(
        "Waiting for {culprit:the network} takes",
        "Look at why the other end is slow to answer, or make fewer calls to it, or make them at once.",
    ),
    "lock": Wording(
        "Waiting for {culprit:a lock, the GIL or another thread} takes",
        "See what the other threads are doing, in Python with `py-spy dump --pid {pid}`. Hold locks for "
        "less time, and move heavy computing to other processes.",
    ),
    "sleep": Wording(
        "Sleeping takes",
        "Look in this span's code for a sleep, a retry's back-off or a polling loop, and wait for the "
        "event itself instead.",
    ),
    "memory": Wording(
        "Waiting for memory ({culprit:changes to its mappings}) takes",
        "Give the service a higher memory limit, or use less; `cat /proc/pressure/memory` shows how short "
        "the host is.",
    ),
    "gpu_copy": Wording(
        "Copies to or from the GPU take",
        "Pin the host buffers (pin_memory=True) and copy with non_blocking=True.",
    ),
    "gpu_sync": Wording(
        "Waiting for the GPU takes",
        "Synchronise less often (`.item()`, `.cpu()`), or make the kernels faster with lower precision or "
        "larger batches.",
    ),
    "await": Wording(
        "Awaiting, or working while another span is current, takes",
        "If this span is not made current for its work, as a database client's often is not, its parent's "
        "time budget has the cause. In async code, look at the spans beneath and beside it for what it "
        "awaits; PYTHONASYNCIODEBUG=1 logs any task that delays it.",
    ),
    "other": Wording(
        "Waiting for {culprit:something other than a disk, socket, lock or timer} takes",
        "See which calls block with `strace -f -T -p {pid}`, and look at what is at their other end.",
    ),
}
_WHOLE = " {share:percent} of this span ({time:time} of {duration:time})."
_PARTIAL = " {time:time} of this span, {share:percent} of the {duration:time} that could be seen."
_FIRST = "Begin with this workload's `{fault}` incident. {fault_step}"

_WORDING = {
    part + extent + fault: Wording(wording.summary + ending, step)
    for part, wording in _CAUSES.items()
    for extent, ending in (("", _WHOLE), ("_partial", _PARTIAL))
    for fault, step in (("", wording.next_step), ("_fault", _FIRST))
}
_OF_RUN = " {share:percent} of the main thread's time ({time:time} of {duration:time})."
#: Where the `run` span needs other words than an application's.
_RUN_CAUSES = {
    "cpu": Wording(
        "Computing takes",
        "If it should be quicker, find the busiest functions with a profiler: `py-spy record` for Python, "
        "or `perf record`.",
    ),
    "disk": Wording(
        _CAUSES["disk"].summary,
        "Read or sync less, read in larger pieces, or move the data to a faster disk; `iostat -x 1` shows "
        "how busy the disk is.",
    ),
    "lock": Wording(
        _CAUSES["lock"].summary,
        "The work, or the hold-up, is in the command's other threads or processes. See how much CPU time "
        "they used; while it runs, `py-spy dump` shows where Python's threads are.",
    ),
    "sleep": Wording(
        _CAUSES["sleep"].summary,
        "Unless the command is meant to be idle, look for a sleep, a retry's back-off or a polling loop, "
        "and wait for the event itself instead.",
    ),
    "other": Wording(
        _CAUSES["other"].summary,
        "The work, or the hold-up, is at the other end. If that is one of the command's processes, the "
        "report shows where its time went.",
    ),
}
_WORDING |= {
    f"{part}_run": Wording(wording.summary + _OF_RUN, wording.next_step)
    for part, wording in (_CAUSES | _RUN_CAUSES).items()
    if part != "await"
}
#: The culprits that the kernel gives as words. The others are devices and peers.
WORDED_CULPRITS = (
    message("a Unix socket"),
    message("a pipe"),
    message("a child process"),
    message("a stop signal"),
    message("a file lock"),
    message("reclaim"),
    message("page faults"),
)
#: The prefix of the evidence that is copied from a deeper fault, to word its next step.
_OF_FAULT = "fault_"


@phrases(TIME_BUDGET)
def _phrases(evidence: Mapping[str, Any], _: Translator) -> dict[str, object]:
    """Translates the culprits that are words, and words the deeper fault's next step if there is one."""
    culprit = tuple(_(one) if one in WORDED_CULPRITS else one for one in evidence["culprit"])
    own = {key.removeprefix(_OF_FAULT): value for key, value in evidence.items() if key.startswith(_OF_FAULT)}
    step = {"fault_step": quoted_step(evidence["fault"], own, _)} if "fault" in evidence else {}
    return {"culprit": culprit, **step}


@rule(
    TIME_BUDGET,
    probe="time_budget",
    reads=(SlowSpan,),
    wording=_WORDING,
    whole_life=False,
    per_batch=True,
    chosen_by_culprit=True,
)
def time_budget(window: Window, _: Limits) -> Iterator[Finding]:
    """Yields a finding for each slow span that one part dominates, within the limits for a batch.

    The slowest span of every workload and part comes before the second slowest of any.
    """
    alike: dict[Hashable, list[tuple[SlowSpan, str]]] = defaultdict(list)
    for span in sorted(window.facts(SlowSpan), key=lambda span: (not span.of_run, -span.budget.longest_ns)):
        if part := _largest(span):
            alike[span.budget.owner.workload, part].append((span, part))
    turns = [(turn, *one) for spans in alike.values() for turn, one in enumerate(spans[:MOST_A_WORKLOAD])]
    reported: Counter[Workload] = Counter()
    for _turn, span, part in sorted(turns, key=lambda one: one[0]):
        if reported[span.budget.owner.workload] < MOST_A_WORKLOAD and reported.total() < MOST:
            reported[span.budget.owner.workload] += 1
            yield _finding(window, span, part)


def _largest(span: SlowSpan) -> str | None:
    """Returns the part, other than computing, that takes half or more of the span, if there is one.

    For the `run` span it is simply the largest.
    """
    parts: Counter[str] = Counter()
    for (part, culprit), ns in span.causes_ns.items():
        if not (span.partial and part == "other" and not culprit):  # it may be anything
            parts[part] += ns
    if span.of_run:
        return max(parts, key=parts.__getitem__, default=None)
    return next(
        (part for part, ns in parts.items() if part != "cpu" and 2 * ns >= span.budget.longest_ns), None
    )


def _fault(window: Window, workload: Workload, part: str, culprits: tuple[str, ...]) -> Verdict | None:
    """Returns the latest verdict of the workload's worst open incident that explains this part, if any."""
    faults = []
    for kind, _level, affected, verdict in window.open_incidents:
        if verdict and affected == workload and part in DECLARED[kind].time_parts:
            must_match = culprits and DECLARED[kind].same_peer_only
            if not must_match or any(peer in verdict.culprit for peer in culprits):
                faults.append(verdict)
    return max(faults, key=lambda fault: SEVERITY[fault.level], default=None)


def _name(part: str, culprit: str, workload: Workload) -> Name:
    """Returns what the kernel blamed for a workload's wait, as a typed name."""
    if culprit in WORDED_CULPRITS:
        return Term(culprit)
    if part == "disk":
        return DeviceName(culprit)
    return (PeerName if part == "network" else PathName)(culprit, frozenset((workload,)))


def _finding(window: Window, span: SlowSpan, part: str) -> Finding:
    budget = span.budget
    blamed = Counter({culprit: ns for (cause, culprit), ns in span.causes_ns.items() if cause == part})
    total = blamed.total()
    named = [culprit for culprit, ns in blamed.most_common() if culprit and 10 * ns >= total][:5]
    culprits = tuple(named) if 2 * sum(blamed[culprit] for culprit in named) >= total else ()
    evidence: dict[str, EvidenceValue] = {
        "cause": Term(part),
        "share": total / budget.longest_ns,
        "time": total / 1e9,
        "duration": budget.longest_ns / 1e9,
        "pid": budget.owner.pid or 0,
    }
    # A run's incidents are reported beside its verdict, and must not count as two alarms.
    fault = None if span.of_run else _fault(window, budget.owner.workload, part, culprits)
    level: Level = fault.level if fault else "ok"
    if fault:
        evidence["fault"] = Term(fault.kind)
        evidence |= {_OF_FAULT + name: value for name, value in step_evidence(fault).items()}
    case = part + ("_run" if span.of_run else "_partial" * span.partial) + "_fault" * (level != "ok")
    middle = (budget.start_ns + budget.end_ns) // 2
    return Finding(
        level,
        case,
        tuple(_name(part, culprit, budget.owner.workload) for culprit in culprits),
        evidence,
        (),
        owner=budget.owner,
        parent=budget.ref,
        time_ns=middle,
        caused_by=fault,
    )
