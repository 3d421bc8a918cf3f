"""The rule on a rank that keeps the others waiting, in NCCL or in MPI."""

from collections.abc import Iterator

from otel_lens.semconv.collectives import COLLECTIVE_STRAGGLER
from otel_lens.semconv.mpi import WORK
from otel_lens.signals.cuda.facts import Collective
from otel_lens.signals.mpi import rules as mpi
from otel_lens.signals.nccl import rules as nccl
from otel_lens.verdicts.rule import Finding, Limits, rule
from otel_lens.verdicts.window import Window


@rule(
    COLLECTIVE_STRAGGLER,
    probe="nccl",
    reads=(Collective, WORK),
    measure="Percent of the time that a host's other ranks wait for one that is mostly last",
    caution=10,
    warning=50,
    wording=nccl.CASES | mpi.CASES,
    whole_life=False,
)
def collective_straggler(window: Window, limits: Limits) -> Iterator[Finding]:
    yield from nccl.stragglers(window, limits)
    yield from mpi.stragglers(window, limits)
