"""The `run` span while the clock is set."""

import pytest

from otel_lens import run_trace
from otel_lens.model import Batch, Interval, Owner
from otel_lens.workload import identify

SECOND, BOOTED = 10**9, 10**18


@pytest.mark.parametrize("step", [0, 86_400 * SECOND, -86_400 * SECOND])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_step_of_the_clock_is_no_part_of_a_runs_time(step, at_once, monkeypatch):
    monkeypatch.setattr(run_trace, "boot_to_unix_ns", lambda: BOOTED + step * at_once)
    owner = Owner(identify({}, "job", None))
    trace = run_trace.RunTrace("job", owner, 0)
    for second, to_unix in enumerate((BOOTED + step * at_once, BOOTED + step, BOOTED + step), 1):
        batch = Batch(to_unix + second * SECOND, SECOND, to_unix_ns=to_unix)
        # The second child was dated at the start, and held back.
        batch.intervals += (Interval("child", owner, at - 9, at, {}) for at in (batch.end_ns, BOOTED + 9))
        trace.adopt(batch)
    trace.end(batch, 0)
    root = batch.intervals[-1]
    assert (root.start_ns, root.end_ns) == (BOOTED + step, BOOTED + step + 3 * SECOND)
