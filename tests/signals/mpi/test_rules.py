"""Which MPI rank is a straggler."""

import pytest
from verdicts.batches import Watch, process, steady, totals

from otel_lens.model import Tally
from otel_lens.semconv import file, mpi
from otel_lens.semconv.collectives import RANK


def rank(number, work_ms, cpu_ms=None, *, steps=10, job="a", wait_ms=None, **other_ms):
    """A second of equal steps. What is not work is spent in the collective, unless told otherwise."""
    owner, whose = process("solver", hash((job, number)) % 9999), {mpi.JOB: job, RANK: number}
    cpu_ns = round((work_ms if cpu_ms is None else cpu_ms) * 1e6)
    yield Tally(mpi.WORK, owner, whose, totals(steps, work_ms, cpu_ns))
    waits = 1000 / steps - work_ms if wait_ms is None else wait_ms
    for kind, ms in {"collective": waits, **other_ms}.items():
        signal = file.CALL if kind == "posix" else mpi.CALL
        attributes = {file.OPERATION: "write", file.MOUNT_POINT: "/"} if kind == "posix" else {mpi.KIND: kind}
        yield Tally(signal, owner, whose | attributes, totals(steps, ms, 1 << 20))


def told(*ranks):
    verdicts = steady(*(tally for one in ranks for tally in one))
    return [(one.level, one.case, one.culprit[0]) for one in verdicts if one.kind == "collective_straggler"]


@pytest.mark.parametrize(
    ("late", "level", "case"),
    [
        (rank(1, 50), "caution", "computing"),
        (rank(1, 95), "warning", "computing"),
        (rank(1, 50, 20), "caution", "blocked"),
        (rank(1, 50, 20, file=30), "caution", "file_io"),
        (rank(1, 50, posix=30), "caution", "file_io"),
        (rank(1, 20, file_collective=30), "caution", "file_io"),
    ],
)
def test_the_rank_with_most_work_is_named_with_what_it_does(late, level, case):
    assert told(rank(0, 20), late, rank(2, 20)) == [(level, case, "rank 1")]


def test_doing_a_collectives_io_for_the_others_is_not_what_makes_a_rank_late():
    ranks = rank(0, 20, file_collective=40), rank(1, 50, file_collective=40, posix=39)
    assert told(*ranks) == [("caution", "computing", "rank 1")]


def test_waiting_for_its_messages_counts_as_waiting_for_it():
    assert told(rank(0, 20, wait_ms=0, point=80), rank(1, 50)) == [("caution", "computing", "rank 1")]


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param((rank(0, 90), rank(1, 95)), id="nearly equal"),
        pytest.param((rank(0, 20), rank(1, 90), rank(2, 90)), id="no single one"),
        pytest.param((rank(0, 20), rank(1, 90, job="b")), id="another job"),
        pytest.param((rank(0, 2, steps=50), rank(1, 90)), id="another communicator"),
        pytest.param((rank(0, 20, wait_ms=1), rank(1, 90)), id="nobody waits"),
        pytest.param((rank(0, 90),), id="alone"),
    ],
)
def test_healthy_twins(ranks):
    assert not told(*ranks)


def test_a_set_up_that_happens_once_is_no_straggler():
    watch = Watch(whole_life=True)
    verdicts = watch.tick(
        *rank(0, 1, steps=1, wait_ms=3000), *rank(1, 3000, steps=1, wait_ms=1), ns=3 * 10**9
    )
    assert not verdicts + watch.tick(*rank(0, 90), *rank(1, 90), times=6) + watch.finish()
