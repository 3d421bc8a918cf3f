import pytest
from verdicts.batches import APP, NEIGHBOUR, steady, totals

from otel_lens.model import Tally
from otel_lens.semconv.lock import KIND, WAIT


def waits(seconds, owner=APP, kind="application"):
    return Tally(WAIT, owner, {KIND: kind}, totals(100, seconds * 10))


@pytest.mark.parametrize(("seconds", "levels"), [(0.9, []), (1, ["caution"]), (4, ["warning"])])
def test_levels(seconds, levels):
    assert [(v.level, v.culprit) for v in steady(waits(seconds))] == [(it, (APP.label,)) for it in levels]


def test_workloads_are_not_added_up():
    assert steady(waits(0.9), waits(0.9, NEIGHBOUR)) == []


def test_the_kernels_locks_get_their_own_advice():
    (verdict,) = steady(waits(0.5), waits(2, kind="kernel_rwsem"))
    assert verdict.case == "kernel" and "/proc/7/task" in verdict.next_step
