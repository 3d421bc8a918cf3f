from dataclasses import replace

import pytest
from verdicts.batches import APP, NEIGHBOUR, SECOND, Watch, requests, steady

from otel_lens.signals.block.facts import DiskLoad
from otel_lens.signals.io_uring.facts import Submitter

MIB, GIB = 1 << 20, 1 << 30


def thread(gib=22, *, size=MIB, busy=1.0, system=0.95, pinning=0.4, polled=False, owner=APP, name="1"):
    """A second of the real case: one thread reads 1 MiB blocks from eight NVMe drives, and stops at 22 GiB/s.
    82% of its CPU goes to submission, of which we take half to be pinning."""
    count, ran_ns = round(gib * GIB / size), round(busy * SECOND)
    return Submitter(
        *(owner, name, count, 16 * count),
        elapsed_ns=SECOND,
        ran_ns=ran_ns,
        waited_ns=0,
        user_ns=round(ran_ns * (1 - system)),
        system_ns=round(ran_ns * system),
        polled_requests=count * polled,
        pinned_requests=count,
        pinned_size=count * size,
        pinned_pages=count * size // 4096,
        timed_ns=round(ran_ns * pinning),
        timed_size=count * size,
    )


UNPINNED = dict.fromkeys(("pinned_requests", "pinned_size", "pinned_pages", "timed_ns", "timed_size"), 0)
NVME = [requests(2816, 0.6, size=MIB, device=f"nvme{n}n1") for n in range(8)]


def test_the_real_case_names_the_submitter_and_its_pages():
    (verdict,) = steady(thread(), *NVME)
    assert (verdict.kind, verdict.level, verdict.culprit) == ("io_page_pinning", "caution", ("app (pid 7)",))
    assert verdict.summary == (
        "The submitter is the limit, not the disk: a thread of app (pid 7) is busy for 100% of the elapsed "
        "time with direct I/O at 22 GiB/s, and spends 40% of its busy time pinning 5,767,168 pages a second, "
        "256 for each request."
    )
    assert "io_uring_register_buffers" in verdict.next_step and "huge pages" in verdict.next_step
    assert verdict.evidence["cpu_time_per_byte"] == pytest.approx(1 / (22 * GIB))


HEALTHY = {
    "registered buffers or huge pages": replace(thread(46), **UNPINNED),
    "the disk is the limit": thread(7, busy=0.32),
    "the disk is the limit, and the thread polls": thread(16, pinning=0.3, polled=True),
    "small requests": thread(2, size=4096),
    "its time goes to computing": thread(system=0.4, pinning=0.3),
    "its time goes to other system calls": thread(5, pinning=0.1),
    "it mostly waits for a CPU": replace(thread(busy=0.3, pinning=1), waited_ns=7 * SECOND // 10),
    "one slow sample among much that has no bio": replace(thread(), timed_ns=1_000_000, timed_size=4096),
}


@pytest.mark.parametrize("submitter", HEALTHY.values(), ids=HEALTHY)
def test_healthy_twins_get_nothing(submitter):
    assert steady(submitter, *NVME) == []


def test_a_burst_is_not_a_limit():
    watch = Watch(whole_life=True)
    assert watch.tick(times=10) + watch.tick(thread(), times=2) + watch.tick(times=10) + watch.finish() == []


def test_a_thread_that_polls_is_named_when_pinning_takes_half_of_it():
    (verdict,) = steady(thread(pinning=0.55, polled=True))
    assert (verdict.kind, verdict.level) == ("io_page_pinning", "warning")


def test_a_request_of_several_bios_is_reckoned_from_its_first():
    whole = thread(size=4 * MIB)
    (verdict,) = steady(replace(whole, timed_ns=whole.timed_ns // 4, timed_size=whole.timed_size // 4))
    assert verdict.evidence["pinning_share"] == pytest.approx(0.4)


def test_threads_are_judged_apart_over_a_whole_life_too():
    idle = [thread(1, busy=0.05, name=name) for name in "234"]
    watch = Watch(whole_life=True)
    assert watch.tick(thread(), *idle, thread(1, busy=0.05, owner=NEIGHBOUR), times=2) == []
    (verdict,) = watch.finish()
    assert (verdict.owner, verdict.evidence["threads"], verdict.evidence["busy"]) == (APP, 1, 1)


@pytest.mark.parametrize("depth", [1, 64], ids=["slow_device", "own_queue"])
def test_disk_slow_does_not_blame_the_disk_meanwhile(depth):
    """A thread that is behind takes its completions late, and the disk's latency shows that."""
    disk = requests(1000, 30, size=MIB), DiskLoad("sda", 1000, 1000 * MIB, 30 * SECOND, 30 * SECOND // depth)
    assert [verdict.kind for verdict in steady(*disk)] == ["disk_slow"]
    assert [verdict.kind for verdict in steady(thread(), *disk)] == ["io_page_pinning"]


def test_a_disk_that_is_very_slow_is_still_named():
    sick = requests(2, 500, device="sdb"), DiskLoad("sdb", 2, 8192, SECOND, SECOND)
    assert {verdict.kind for verdict in steady(thread(), *sick, *NVME)} == {"io_page_pinning", "disk_slow"}
