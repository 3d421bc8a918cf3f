"""Spans that leave while the operation around them still runs."""

import contextlib
import os
import signal

import pytest
from lab import mpi
from lab.watching import Watcher

from otel_lens.semconv.common import SIZE
from otel_lens.semconv.nesting import INCOMPLETE

PROBES = "mpi,file"
pytestmark = pytest.mark.usefixtures("netns")


@contextlib.contextmanager
def inside_a_call(watch, folder):
    """The span of a write, whose MPI-IO call has not returned."""
    env = watch.probe("mpi").environment(mpi.environment())
    with watch.start(mpi.job("mpich", ranks=1, source="mpi_long_write.c"), env=env, cwd=folder):
        try:
            seen = watch.until(lambda seen: seen.spans("file write", {SIZE: 23}))
            yield seen.spans("file write", {SIZE: 23})[0]
        finally:
            (folder / "go").touch()


def parent_and_rank(watch, write):
    seen = watch.until(
        lambda seen: seen.spans("mpi rank 0") and write.parent in [span.ref for span in seen.intervals]
    )
    for _ in range(3):  # a stand-in that came as well would come in these
        seen.add(watch.read())
    (parent,) = (span for span in seen.intervals if span.ref == write.parent)
    assert len(seen.spans(INCOMPLETE)) == (parent.name == INCOMPLETE)
    return parent, seen.spans("mpi rank 0")[0]


def test_a_long_call_takes_the_id_that_its_children_were_given(watch, tmp_path):
    with inside_a_call(watch, tmp_path) as write:
        assert not any(watch.read().spans(INCOMPLETE) for _ in range(3))
    parent, rank = parent_and_rank(watch, write)
    assert (parent.name, parent.parent) == ("mpi file_write_at", rank.ref)


def test_a_call_that_is_killed_has_a_stand_in(watch, tmp_path):
    with inside_a_call(watch, tmp_path) as write:
        os.kill(write.owner.pid, signal.SIGKILL)
    parent, rank = parent_and_rank(watch, write)
    assert (parent.name, parent.parent, parent.owner) == (INCOMPLETE, rank.ref, write.owner)
    assert parent.start_ns < write.start_ns < write.end_ns == parent.end_ns


def test_so_has_one_that_outlasts_the_agent(tmp_path):
    with contextlib.closing(Watcher({"probes": PROBES})) as watch, inside_a_call(watch, tmp_path) as write:
        last = watch.sensor.read(last=True)
    assert [span.name for span in last.intervals if span.ref == write.parent] == [INCOMPLETE]


def test_the_budget_never_takes_a_ranks_span_or_its_jobs(tmp_path):
    (tmp_path / "go").touch()
    with contextlib.closing(Watcher({"probes": "mpi", "spans.per_second": 0})) as watch:
        env = watch.probe("mpi").environment(mpi.environment())
        seen = watch(mpi.job("mpich", ranks=1, source="mpi_long_write.c"), env=env, cwd=tmp_path)
        seen.add(watch.sensor.read(last=True))
    assert sorted(span.name for span in seen.intervals) == ["mpi job", "mpi rank 0"]
