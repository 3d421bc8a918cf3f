"""The MPI rank that keeps the others waiting, and what it is doing meanwhile.

An MPI collective holds each rank until the last has come, so the last is the one with the most work between
two. Comparing work needs no numbering of the collectives, which an agent that joins a running job lacks. It
also leaves out waits for a CPU, which reorder the ranks of a balanced job on a busy host.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from otel_lens.model import Owner, Tally, Totals
from otel_lens.semconv import file, mpi
from otel_lens.semconv.collectives import RANK
from otel_lens.verdicts.measures import busy_ns
from otel_lens.verdicts.rule import Finding, Limits, Wording
from otel_lens.verdicts.window import Window

_FEWEST = 5
_WAITS = ("point", "collective", "file_collective")

CASES = {
    "computing": Wording(
        "Rank {rank}, {affected}, is still computing when the rest of this host's {ranks} ranks are ready, "
        "for {late:time} in each of {collectives:#collective} on average, which keeps them waiting "
        "{waiting:percent} of the time.",
        "Compare `perf top -p {pid}` with another rank's. Give the ranks equal shares of the work, and "
        "spread what only this one does.",
    ),
    "file_io": Wording(
        "Rank {rank}, {affected}, is still reading or writing files when the rest of this host's {ranks} "
        "ranks are ready, for {late:time} in each of {collectives:#collective} on average, which keeps them "
        "waiting {waiting:percent} of the time.",
        "Share the I/O among the ranks with `MPI_File_write_at_all`, or overlap it with "
        "`MPI_File_iwrite_at`. `--probes +mpi,+file` shows the mount point and the slow files.",
    ),
    "blocked": Wording(
        "Rank {rank}, {affected}, is asleep or blocked when the rest of this host's {ranks} ranks are ready, "
        "for {late:time} in each of {collectives:#collective} on average, which keeps them waiting "
        "{waiting:percent} of the time.",
        "See what it waits for with `gdb -p {pid} -batch -ex bt`. `--probes +mpi,+file` shows whether it is "
        "a file.",
    ),
}


@dataclass(eq=False)
class _Rank:
    owner: Owner
    number: int
    work: Totals = field(default_factory=Totals)
    calls: list[Tally] = field(default_factory=list)
    #: By kind of call.
    inside: defaultdict[object, Totals] = field(default_factory=lambda: defaultdict(Totals))

    @property
    def steady_ns(self) -> int:
        """Without its longest step, which may be a set-up that happens once."""
        return self.work.busy_ns - self.work.longest_ns

    def joins(self, other: "_Rank", kind: str) -> bool:
        """Ranks that make different numbers of collectives are in different communicators."""
        counts = self.inside[kind].count, other.inside[kind].count
        return self is not other and math.isclose(*counts, rel_tol=0.02, abs_tol=2)

    def own_its_files(self) -> None:
        """A collective on a file that only this rank has open is its own work."""
        alone = self.inside.pop("file_collective", Totals())
        self.work.busy_ns += alone.busy_ns
        self.work.longest_ns = max(self.work.longest_ns, alone.longest_ns)
        self.inside["file"].add(alone)

    def file_ns(self, window: Window) -> int:
        """Its MPI-IO, or all that the `file` probe saw but the I/O that it did for a collective."""
        seen = busy_ns(t for t in window.of(self.owner.workload, file.CALL) if t.owner == self.owner)
        return max(self.inside["file"].busy_ns, seen - self.inside["file_collective"].busy_ns)


def _jobs(window: Window) -> Iterable[list[_Rank]]:
    ranks: dict[Owner, _Rank] = {}
    jobs = defaultdict(list)
    for tally in window.tallies(mpi.WORK):
        if isinstance(number := tally.attributes.get(RANK), int):
            if tally.owner not in ranks:
                ranks[tally.owner] = _Rank(tally.owner, number)
                jobs[tally.attributes[mpi.JOB]].append(ranks[tally.owner])
            ranks[tally.owner].work.add(tally.totals)
    for tally in window.tallies(mpi.CALL):
        if rank := ranks.get(tally.owner):
            rank.calls.append(tally)
            rank.inside[tally.attributes[mpi.KIND]].add(tally.totals)
    return jobs.values()


def stragglers(window: Window, limits: Limits) -> Iterator[Finding]:
    for job in _jobs(window):
        for rank in [one for one in job if not any(one.joins(other, "file_collective") for other in job)]:
            rank.own_its_files()
        late, *others = sorted(job, key=lambda rank: -rank.steady_ns)
        if peers := [one for one in others if one.joins(late, "collective")]:
            yield from _judge(late, peers, window, limits)


def _judge(late: _Rank, peers: list[_Rank], window: Window, limits: Limits) -> Iterator[Finding]:
    second = peers[0]
    collectives = min(late.work.count, second.work.count)
    waited_ns = min(sum(peer.inside[kind].busy_ns for kind in _WAITS) for peer in peers)
    lead_ns = min(late.steady_ns - second.steady_ns, waited_ns)
    waiting = min(lead_ns / 1e9 / window.seconds, 1.0)
    if collectives < _FEWEST or not (level := limits.level(100 * waiting)):
        return
    more_ns = late.work.busy_ns - second.work.busy_ns
    if 2 * (late.file_ns(window) - second.file_ns(window)) > more_ns:
        case = "file_io"
    else:
        case = "computing" if 2 * (late.work.size - second.work.size) > more_ns else "blocked"
    evidence = {
        "rank": late.number,
        "pid": late.owner.pid or 0,
        "ranks": len(peers) + 1,
        "collectives": collectives,
        "late": lead_ns / 1e9 / (collectives - 1),
        "waiting": waiting,
    }
    culprit, calls = (f"rank {late.number}", late.owner.label), late.calls + second.calls
    yield Finding(level, case, culprit, evidence, calls, str(late.owner.pid), owner=late.owner)
