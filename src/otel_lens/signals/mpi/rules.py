"""Finds the MPI rank that keeps the others waiting, and what it is doing meanwhile.

An MPI collective holds each rank until the last has come, so the last is the one with the most work between
two. Comparing work needs no numbering of the collectives, which an agent that joins a running job lacks. It
also leaves out waits for a CPU, which reorder the ranks of a balanced job on a busy host.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from otel_lens.model import Owner, Tally, Totals
from otel_lens.model.culprits import (
    ProcessName,
    Term,
)
from otel_lens.semconv import file, mpi
from otel_lens.semconv.collectives import RANK
from otel_lens.signals.collectives.rules import Library, add_library
from otel_lens.verdicts.measures import busy_ns
from otel_lens.verdicts.rule import Finding, Limits, Wording
from otel_lens.verdicts.window import Window

_FEWEST_COLLECTIVES = 5
_WAITS = ("point", "collective", "file_collective")

_WORDING = {
    "computing": Wording(
        "Rank {rank}, {affected}, is still computing when the rest of this host's {ranks} ranks are ready, "
        "for {late:time} in each of {collectives:#collective} on average, which keeps them waiting "
        "{waiting:percent} of the {window:time} observed.",
        "Compare `perf top -p {pid}` with another rank's. Give the ranks equal shares of the work, and "
        "spread what only this one does.",
    ),
    "file_io": Wording(
        "Rank {rank}, {affected}, is still reading or writing files when the rest of this host's {ranks} "
        "ranks are ready, for {late:time} in each of {collectives:#collective} on average, which keeps them "
        "waiting {waiting:percent} of the {window:time} observed.",
        "Share the I/O among the ranks with `MPI_File_write_at_all`, or overlap it with "
        "`MPI_File_iwrite_at`. `--probes +mpi,+file` shows the mount point and the slow files.",
    ),
    "blocked": Wording(
        "Rank {rank}, {affected}, is asleep or blocked when the rest of this host's {ranks} ranks are ready, "
        "for {late:time} in each of {collectives:#collective} on average, which keeps them waiting "
        "{waiting:percent} of the {window:time} observed.",
        "See what it waits for with `gdb -p {pid} -batch -ex bt`. `--probes +mpi,+file` shows whether it is "
        "a file.",
    ),
}


@dataclass(eq=False)
class _Rank:
    """What one rank did in the window."""

    owner: Owner
    number: int
    work: Totals = field(default_factory=Totals)
    calls: list[Tally] = field(default_factory=list)
    #: Its time inside MPI, by kind of call.
    inside: defaultdict[object, Totals] = field(default_factory=lambda: defaultdict(Totals))

    @property
    def steady_ns(self) -> int:
        """Its work without its longest step, which may be a set-up that happens once."""
        return self.work.busy_ns - self.work.longest_ns

    def shares_collectives(self, other: "_Rank", kind: str) -> bool:
        """Returns whether two ranks seem to share a communicator, as they made about as many such calls."""
        counts = self.inside[kind].count, other.inside[kind].count
        return self is not other and math.isclose(*counts, rel_tol=0.02, abs_tol=2)

    def count_file_collectives_as_work(self) -> None:
        """For a rank that has its files open alone: its collectives on them are work, and not waits."""
        alone = self.inside.pop("file_collective", Totals())
        self.work.busy_ns += alone.busy_ns
        self.work.longest_ns = max(self.work.longest_ns, alone.longest_ns)
        self.inside["file"].add(alone)

    def file_ns(self, window: Window) -> int:
        """Returns its time in file I/O: its MPI-IO or, if more, what the `file` probe saw outside
        collectives.
        """
        seen = busy_ns(t for t in window.of(self.owner.workload, file.CALL) if t.owner == self.owner)
        return max(self.inside["file"].busy_ns, seen - self.inside["file_collective"].busy_ns)


def _jobs(window: Window) -> Iterable[list[_Rank]]:
    """Returns the ranks on this host, grouped by MPI job."""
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


def _stragglers(window: Window, limits: Limits) -> Iterator[Finding]:
    for job in _jobs(window):
        for rank in [
            one for one in job if not any(one.shares_collectives(other, "file_collective") for other in job)
        ]:
            rank.count_file_collectives_as_work()
        late, *others = sorted(job, key=lambda rank: -rank.steady_ns)
        if peers := [one for one in others if one.shares_collectives(late, "collective")]:
            yield from _judge(late, peers, window, limits)


def _judge(late: _Rank, peers: list[_Rank], window: Window, limits: Limits) -> Iterator[Finding]:
    """Yields a finding if `late` keeps `peers` waiting. They are sorted with the most work first."""
    second = peers[0]
    collectives = min(late.work.count, second.work.count)
    waited_ns = min(sum(peer.inside[kind].busy_ns for kind in _WAITS) for peer in peers)
    lead_ns = min(late.steady_ns - second.steady_ns, waited_ns)
    waiting = min(lead_ns / 1e9 / window.seconds, 1.0)
    if collectives < _FEWEST_COLLECTIVES or not (level := limits.level(100 * waiting)):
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
    culprit, calls = (Term(f"rank {late.number}"), ProcessName.of(late.owner)), late.calls + second.calls
    yield Finding(
        level, case, culprit, evidence, calls, str(late.owner.pid), owner=late.owner, lost_s=lead_ns / 1e9
    )


add_library(Library("mpi", (mpi.WORK,), _WORDING, _stragglers))
