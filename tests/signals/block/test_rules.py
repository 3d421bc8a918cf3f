import pytest
from verdicts.batches import APP, MS, NEIGHBOUR, SECOND, Watch, process, requests, steady

from otel_lens.model import Owner
from otel_lens.signals.block.facts import DiskLoad

KERNEL = Owner(process("kernel").workload)
IOSTATS_OFF = DiskLoad("sda", 0, 0, 0, 0)


def load(depth, busy=1.0):
    return DiskLoad("sda", 1000, 0, round(depth * busy * SECOND), round(busy * SECOND))


def told(verdicts):
    return {(verdict.owner.workload.name, verdict.level, verdict.case) for verdict in verdicts}


@pytest.mark.parametrize("facts", [(load(1),), ()])
@pytest.mark.parametrize(("ms", "level"), [(20, "caution"), (250, "warning")])
def test_a_slow_device(ms, level, facts):
    (verdict,) = steady(requests(1000 // ms, ms), *facts)
    assert (verdict.kind, verdict.level, verdict.case) == ("disk_slow", level, "slow_device")
    assert (verdict.owner, verdict.culprit) == (APP, ("sda", APP.label))
    assert "sda is slow" in verdict.summary


def test_without_iostats_a_neighbour_is_not_ruled_out():
    (verdict,) = steady(requests(30, 32), IOSTATS_OFF)
    assert (verdict.level, verdict.case) == ("caution", "unknown_queue")
    assert "or busy with work" in verdict.summary and "/sys/block/sda/queue/iostats" in verdict.next_step


@pytest.mark.parametrize(
    "seen",
    [
        (requests(5000, 0.2), load(1)),
        (requests(995, 0.5), requests(5, 30), load(1)),
        (requests(1, 30), load(1, busy=0.03)),
        (requests(20, 40, op="flush"), requests(20, 150, op="discard"), requests(200, 0.3), load(2)),
        (requests(40, 25, size=4 << 20), load(1)),
        (requests(100, 0.1, error="EOPNOTSUPP", op="discard"), requests(9, 0.1, error="EAGAIN")),
        (requests(3, 0.1, error="EOPNOTSUPP", op="flush"),),
    ],
    ids=["fast", "rare outliers", "few samples", "flushes", "large", "normal errors", "no flush"],
)
def test_a_healthy_disk(seen):
    assert steady(*seen) == []


@pytest.mark.parametrize("facts", [(load(128),), (IOSTATS_OFF,), ()])
def test_a_disk_that_one_workload_saturates_is_ok(facts):
    (verdict,) = steady(requests(500, 250), *facts)
    assert (verdict.level, verdict.case, verdict.incident_id) == ("ok", "own_queue", None)


@pytest.mark.parametrize("known", [True, False])
def test_a_deep_burst_among_shallow_seconds_is_no_slow_device(known):
    watch = Watch(whole_life=True)
    shallow = (requests(1000, 0.9), *[load(1)] * known)
    verdicts = watch.tick(*shallow, times=9) + watch.tick(requests(500, 45), *[load(22)] * known)
    verdicts += watch.tick(*shallow, times=9) + watch.finish()
    assert told(verdicts) == {("app", "ok", "own_queue")}


def test_a_neighbour_that_fills_the_queue_is_named():
    verdicts = steady(requests(30, 32), requests(250, 32, NEIGHBOUR), load(9))
    assert told(verdicts) == {("app", "caution", "shared_queue"), ("backup", "ok", "own_queue")}
    (victim,) = [verdict for verdict in verdicts if verdict.owner == APP]
    assert victim.culprit == ("sda", NEIGHBOUR.label)
    assert NEIGHBOUR.label in victim.summary


def test_an_unwatched_neighbour_and_time_queued_before_issue():
    (verdict,) = steady(requests(30, 1, queue_ms=31), load(32))
    assert (verdict.level, verdict.case, verdict.culprit) == ("caution", "unwatched_queue", ("sda",))
    assert "97% of it" in verdict.summary and "32 ms" in verdict.summary


def test_nobody_waits_for_the_kernels_background_work():
    background = requests(30, 32, KERNEL, op="write"), requests(30, 32, op="write", back=True)
    verdicts = steady(*background, requests(1000, 32, NEIGHBOUR), load(34))
    assert told(verdicts) == {("backup", "ok", "own_queue")}


def test_fast_requests_of_others_or_on_other_disks_hide_nothing():
    fast = requests(90_000, 0.001, NEIGHBOUR), requests(90_000, 0.001, device="nvme0n1")
    assert told(steady(requests(45, 20), *fast, load(1))) == {("app", "caution", "slow_device")}


def test_workloads_with_too_few_samples_each_are_judged_together():
    (verdict,) = steady(*(requests(2, 20, process(f"job{n}")) for n in range(20)), load(1))
    assert (verdict.owner.workload.name, verdict.case, verdict.culprit) == (
        "otel-lens",
        "slow_device",
        ("sda",),
    )
    assert "several workloads" in verdict.summary


def test_a_request_that_ends_in_a_short_last_batch_makes_no_queue():
    watch = Watch(whole_life=True)
    watch.tick(requests(4, 250), DiskLoad("sda", 4, 0, SECOND, SECOND))
    watch.tick(requests(1, 250), DiskLoad("sda", 1, 0, 250 * MS, 4 * MS), ns=4 * MS)
    assert told(watch.finish()) == {("app", "warning", "slow_device")}


@pytest.mark.parametrize(
    ("error", "case"),
    [("EIO", "io_error"), ("EOPNOTSUPP", "io_error"), ("ENOSPC", "no_space"), ("ETIMEDOUT", "unreachable")],
)
def test_one_failed_request_is_told_at_once(error, case):
    (verdict,) = Watch().tick(requests(1, 1, error=error), requests(9000, 0.1))
    assert (verdict.kind, verdict.level, verdict.case) == ("disk_error", "warning", case)
    assert verdict.culprit == ("sda",)
    assert "1 request from" in verdict.summary and error in verdict.summary


def test_each_disk_has_its_own_incident():
    verdicts = Watch().tick(requests(1, 1, error="EIO"), requests(1, 1, error="EIO", device="sdb"))
    assert len({verdict.incident_id for verdict in verdicts}) == 2
