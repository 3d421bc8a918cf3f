"""What the nccl probe makes of calls into a stand-in library."""

import contextlib

import pytest
from lab import cuda, lens

from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.semconv.nccl import CALL, OPERATION
from otel_lens.signals.cuda.facts import Collective, OpenCall

PROBES = "nccl"
RANK_STEPS = """
    n = Nccl(int(sys.argv[1]), 4, sys.argv[2].encode())
    print(flush=True)
    for _ in sys.stdin:
        n.all_reduce(1), n.ncclSend(0, 1, 7, 0, n.communicator, 0)
        print(flush=True)
"""

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def env(watch, tmp_path_factory):
    return watch.probe("nccl").environment(cuda.stand_ins(tmp_path_factory.mktemp("nccl")))


def sums(seen):
    return {
        (tally.attributes[OPERATION], tally.attributes.get(RANK)): (tally.totals.count, tally.totals.size)
        for tally in seen.of(CALL, {ERROR_TYPE: None})
    }


@pytest.mark.portable("5.10")
def test_each_collective_has_its_bytes_and_rank(watch, env):
    code = """
        n = Nccl(3, 8)
        c = n.communicator
        for kind in range(12):
            n.ncclAllReduce(0, 0, 10**kind, kind, 0, c, 0)
        n.ncclReduceScatter(0, 0, 1, 0, 0, c, 0), n.ncclGather(0, 0, 2, 0, 0, c, 0)
        n.ncclScatter(0, 0, 3, 0, 0, c, 0), n.ncclReduce(0, 0, 4, 0, 0, 0, c, 0)
        n.ncclAllGather(0, 0, 5, 0, c, 0), n.ncclAlltoAll(0, 0, 6, 0, c, 0)
        n.ncclSend(0, 7, 0, 0, c, 0), n.ncclRecv(0, 8, 0, 0, c, 0)
        n.standInFailNext(7), n.ncclBroadcast(0, 0, 9, 0, 0, c, 0)
        n.ncclGroupEnd()
        n.standInFailNext(6), n.all_reduce(1)
    """
    seen = watch(cuda.python(code), env=env)
    singles = ("reduce_scatter", "gather", "scatter", "reduce", "all_gather", "all_to_all", "send", "recv")
    assert sums(seen) == {
        ("comm_init", 3): (1, 0),
        ("all_reduce", 3): (12, 112_842_884_411),
        **{(name, 3): (1, size) for size, name in enumerate((*singles, "broadcast"), 1)},
        ("group_end", None): (1, 0),
    }
    (failure,) = seen.spans("nccl all_reduce", {ERROR_TYPE: "ncclRemoteError"})
    assert failure.attributes[RANK] == 3


def test_ranks_come_from_every_way_of_making_a_communicator(watch, env):
    code = """
        import ctypes
        n, made = Nccl(5, 8), (ctypes.c_uint64 * 2)()
        n.ncclCommSplit(n.communicator, 1, 0, made, 0), n.ncclAllGather(0, 0, 1, 0, made[0], 0)
        n.ncclCommInitRankScalable(made, 8, 6, 1, bytes(128), 0), n.ncclAllGather(0, 0, 2, 0, made[0], 0)
        n.ncclCommInitAll(made, 2, 0), n.ncclAllGather(0, 0, 3, 0, made[1], 0)
        n.ncclCommDestroy(made[1]), n.ncclAllGather(0, 0, 4, 0, made[1], 0)
    """
    seen = sums(watch(cuda.python(code), env=env))
    assert [seen["all_gather", rank] for rank in (5, 6, 1, None)] == [(1, size) for size in (1, 2, 3, 4)]


def open_calls(seen):
    return [fact for fact in seen.facts if isinstance(fact, OpenCall)]


def collectives(seen):
    return [fact for fact in seen.facts if isinstance(fact, Collective)]


def test_the_ranks_of_one_job_are_ordered_in_each_collective(watch, env):
    with contextlib.ExitStack() as stack:
        *ranks, stranger = (
            stack.enter_context(cuda.running(watch, cuda.python(RANK_STEPS, rank, job), env=env))
            for rank, job in ((0, "a"), (1, "a"), (2, "a"), (3, "b"))
        )
        for process in (stranger, ranks[2], ranks[2], ranks[0]):
            cuda.tell(process)
        assert not collectives(watch.read())
        for rank in (1, 1, 0):
            cuda.tell(ranks[rank])
        first, second = collectives(watch.read())
        cuda.tell(ranks[0])
        assert not collectives(watch.read())
    assert [[entry.rank for entry in one.entries] for one in (first, second)] == [[2, 0, 1], [2, 1, 0]]
    assert [entry.owner.pid for entry in first.entries] == [ranks[rank].pid for rank in (2, 0, 1)]
    assert 0 == first.entries[0].late_ns < first.entries[1].late_ns < first.entries[2].late_ns

    watch(cuda.python("Nccl(0, 1)"), env=env)
    assert not list(watch.sensor.shared.kernel.maps["communicators"].items())


def test_a_call_that_hangs_is_reported(watch, env):
    code = "n = Nccl(0, 2); n.standInHangNext(0); print(flush=True); n.all_reduce(2)"
    with cuda.running(watch, cuda.python(code), env=env) as process:
        (call,) = open_calls(watch.until(open_calls))
    assert call == OpenCall(call.owner, process.pid, "ncclAllReduce", "all_reduce", call.age_ns, 8)


def test_run_reports_collectives(tmp_path):
    command = cuda.python("Nccl(1, 2).all_reduce(1 << 20)")
    recording = lens.run(tmp_path, command, "--probes", "nccl", env=cuda.stand_ins(tmp_path))
    assert recording.total("lens.nccl.io", {RANK: 1}) == 4 << 20
    assert "all_reduce" in recording.result.stderr and "4 MiB" in recording.result.stderr
