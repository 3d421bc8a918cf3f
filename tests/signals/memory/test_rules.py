import pytest
from verdicts.batches import APP, NEIGHBOUR, Watch, process, requests, steady, totals

from otel_lens.model import Tally, Totals
from otel_lens.semconv.memory import CAUSE, MAJOR_FAULT, READ_AGAIN, READ_IN, RECLAIM


def reclaims(ms, owner=APP, cause="cgroup_reclaim", times=1):
    return Tally(RECLAIM, owner, {CAUSE: cause}, totals(times, ms / times))


def faults(ms, owner=APP):
    return Tally(MAJOR_FAULT, owner, {CAUSE: "major_fault"}, totals(100, ms / 100))


@pytest.mark.parametrize(
    ("seen", "told"),
    [
        (reclaims(9), []),
        (reclaims(11), [("mem_stall", "caution")]),
        (reclaims(110), [("mem_stall", "warning")]),
        (faults(90), []),
        (faults(110), [("fault_stall", "caution")]),
        (faults(1100), [("fault_stall", "warning")]),
    ],
)
def test_levels_follow_the_time_lost_each_second(seen, told):
    assert [(verdict.kind, verdict.level) for verdict in steady(seen)] == told


@pytest.mark.parametrize(
    ("cause", "advice"),
    [("cgroup_reclaim", "memory.max"), ("host_reclaim", "free -h"), ("node_reclaim", "zone_reclaim_mode")],
)
def test_the_advice_fits_what_ran_short(cause, advice):
    (verdict,) = steady(reclaims(40, cause=cause), reclaims(10, cause="host_reclaim"))
    assert advice in verdict.next_step and "50 ms a second" in verdict.summary


def test_the_processes_that_stall_most_are_named():
    (verdict,) = steady(faults(300), faults(200, process("app", 9)), faults(1, process("app", 10)))
    assert verdict.culprit == ("app (pid 7)", "app (pid 9)")


def test_a_short_commands_cold_start_is_no_stall():
    watch = Watch(whole_life=True)
    assert not watch.tick(faults(200), ns=400 * 10**6) + watch.finish()


def test_many_healthy_workloads_do_not_add_up_to_a_stall():
    assert not steady(*(reclaims(5, process(f"app{number}")) for number in range(50)))


def test_reclaim_explains_its_own_workloads_faults_and_slow_disk():
    first, *others = Watch().tick(
        reclaims(50), faults(500), requests(20, 50), faults(500, NEIGHBOUR), times=10
    )
    assert (first.kind, first.caused_by) == ("mem_stall", None)
    assert {(verdict.kind, verdict.owner, verdict.caused_by) for verdict in others} == {
        ("fault_stall", APP, "mem_stall"),
        ("disk_slow", APP, "mem_stall"),
        ("fault_stall", NEIGHBOUR, None),
    }


def test_streaming_files_through_a_limit_is_normal_even_after_a_cold_start():
    watch, quick = Watch(), reclaims(200, times=2000)
    (verdict,) = watch.tick(quick, faults(10), times=2) + watch.tick(quick, times=15)
    assert (verdict.level, verdict.case) == ("ok", "streaming")


@pytest.mark.parametrize(
    "seen",
    [(reclaims(200, times=2000), faults(10)), (reclaims(200, cause="host_reclaim", times=2000),)],
    ids=["pages come back", "the host is short"],
)
def test_quick_reclaim_can_still_be_a_stall(seen):
    assert [(verdict.kind, verdict.level) for verdict in steady(*seen)] == [("mem_stall", "warning")]


def test_the_seconds_in_which_a_rate_fills_the_window_count_towards_its_hold():
    steady_rate, burst = Watch(), Watch()
    assert not steady_rate.tick(times=10) + steady_rate.tick(faults(210), times=4)
    assert [verdict.kind for verdict in steady_rate.tick(faults(210))] == ["fault_stall"]
    assert not burst.tick(times=10) + burst.tick(faults(1100)) + burst.tick(faults(1), times=2)


def reads(first, again, owner=APP):
    return Tally(READ_IN, owner, {}, Totals(first)), Tally(READ_AGAIN, owner, {}, Totals(again))


@pytest.mark.parametrize("ms", [3, 200])
def test_reading_the_same_files_again_at_a_limit_is_a_caution(ms):
    (verdict,) = steady(reclaims(ms, times=2000), *reads(10, 190))
    assert (verdict.level, verdict.case) == ("caution", "thrashing")
    assert "95% of what they read into the cache" in verdict.summary and "memory.max" in verdict.next_step


@pytest.mark.parametrize(
    "seen", [reads(200, 0), reads(200, 20), reads(1, 3), reads(0, 200, NEIGHBOUR)], ids=range(4)
)
def test_streaming_with_little_read_again_stays_ok(seen):
    assert [verdict.level for verdict in steady(reclaims(200, times=2000), *seen)] == ["ok"]


def test_reading_again_with_no_limit_reached_is_no_stall():
    assert not steady(*reads(0, 200)) and not steady(reclaims(3, cause="host_reclaim"), *reads(0, 200))
