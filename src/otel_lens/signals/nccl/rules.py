"""Finds the NCCL rank that keeps the others waiting."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from otel_lens.model.culprits import (
    ProcessName,
    Term,
)
from otel_lens.semconv import nccl
from otel_lens.signals.collectives.rules import Library, add_library
from otel_lens.signals.cuda.facts import Collective
from otel_lens.verdicts.rule import Finding, Limits, Wording
from otel_lens.verdicts.window import Window

#: A straggler is last in at least this many collectives, and in this share of all.
_FEWEST_LATE = 5
_LEAST_LATE_SHARE = 0.75
#: Calls only queue work, so healthy ranks enter a few milliseconds apart and nobody waits.
_LEAST_LEAD_NS = 5_000_000
_NOT_COLLECTIVE = ("send", "recv", "group_end", "group_start", "init")

_WORDING = {
    "late": Wording(
        "Rank {rank}, {affected}, was the last of this host's {ranks} ranks to enter {last:percent} of "
        "{collectives:#collective}, typically by {late:time}, which may keep the others waiting "
        "{waiting:percent} of the {window:time} observed.",
        "Compare `py-spy top --pid {pid}` with another rank's. Give the ranks equal work with "
        "`DistributedSampler(dataset, drop_last=True)` and samples of like length, and move logging and "
        "checkpoints off this rank.",
    )
}


def _ahead_ns(collectives: list[Collective]) -> int:
    """Returns how long the other ranks were ahead of the last one, summed over the collectives.

    A lead that they carry into the next collective is counted once.
    """
    leads: list[int] = []
    reached = 0
    for one in sorted(collectives, key=lambda one: one.began_ns):
        start, end = (one.began_ns + entry.late_ns for entry in one.entries[-2:])
        carried = leads.pop() if start < reached else 0
        leads.append(max(end - start, carried))
        reached = end
    return sum(leads)


def _stragglers(window: Window, limits: Limits) -> Iterator[Finding]:
    communicators = defaultdict(list)
    for collective in window.facts(Collective):
        communicators[collective.communicator].append(collective)
    for collectives in communicators.values():
        ((rank, times),) = Counter(one.entries[-1].rank for one in collectives).most_common(1)
        if times < _FEWEST_LATE or times < _LEAST_LATE_SHARE * len(collectives):
            continue
        late = [one for one in collectives if one.entries[-1].rank == rank]
        owner = late[-1].entries[-1].owner
        calls = [
            tally
            for tally in window.of(owner.workload, nccl.CALL)
            if tally.owner == owner and tally.attributes[nccl.OPERATION] not in _NOT_COLLECTIVE
        ]
        leads = sorted(one.entries[-1].late_ns - one.entries[-2].late_ns for one in late)
        lead_ns, waiting = leads[len(leads) // 2], min(_ahead_ns(late) / 1e9 / window.seconds, 1.0)
        if lead_ns >= _LEAST_LEAD_NS and (level := limits.level(100 * waiting)):
            evidence = {
                "rank": rank,
                "pid": owner.pid or 0,
                "ranks": len(late[-1].entries),
                "collectives": len(collectives),
                "last": times / len(collectives),
                "late": lead_ns / 1e9,
                "waiting": waiting,
            }
            culprit = (Term(f"rank {rank}"), ProcessName.of(owner))
            lost_s = waiting * window.seconds
            yield Finding(level, "late", culprit, evidence, calls, str(owner.pid), owner=owner, lost_s=lost_s)


add_library(Library("nccl", (Collective,), _WORDING, _stragglers), main=True)
