"""What happens to a part of the agent that raises."""

import pytest

from otel_lens.model import Drop
from otel_lens.model import guard as guards
from otel_lens.model.guard import Guard, Part

TCP = Part.of_probe("tcp")


def invert(number):
    return 1 / number


@pytest.fixture
def at(monkeypatch):
    """Runs a step at so many seconds, under a guard like the one that users have."""
    monkeypatch.delenv(guards.FAIL_FAST)

    def run(seconds, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(guards.time, "monotonic", lambda: seconds)
            return run.guard.run(*arguments)

    run.guard = Guard()
    return run


def test_under_test_nothing_is_caught():
    with pytest.raises(ZeroDivisionError):
        Guard().run(TCP, invert, 0)


def test_a_part_is_turned_off_after_failing_for_half_a_minute(at, caplog):
    for second in range(30):
        assert at(second, TCP, invert, 0) is None
        assert at(second, TCP, abs, -1) == 1  # another step's success excuses nothing
    assert not at.guard.off
    at(30, TCP, invert, 0)
    assert at.guard.off[TCP].cause == "The tcp probe failed with ZeroDivisionError"
    assert at(31, TCP, invert, 2) is None
    assert at(31, Part.of_probe("block"), invert, 2) == 0.5
    assert at.guard.take_drops() == [Drop("tcp", "probe_failed", 31, lossy=True)]
    assert at.guard.take_drops() == []
    assert [record.getMessage() for record in caplog.records if record.exc_info] == [
        "The tcp probe failed (1 so far). The rest goes on.",
        "The tcp probe failed (10 so far). The rest goes on.",
        "The tcp probe keeps failing, and is off until a restart.",
    ]


def test_one_workloads_odd_records_do_not_turn_a_part_off_for_all(at):
    for second in range(100):
        at(second, TCP, invert, 0)
        assert at(second, TCP, invert, 2) == 0.5
    assert at.guard.failures[TCP] == (100, "ZeroDivisionError")


def test_the_core_is_never_turned_off(at):
    loop = Part("core", "loop")
    for second in range(100):
        at(second, loop, invert, 0)
    assert at(100, loop, invert, 2) == 0.5
