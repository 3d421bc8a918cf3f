import contextlib
import mmap
import os
import sys
from pathlib import Path

import pytest
from lab import disks
from lab.compile import PROGRAMS
from lab.watching import Watcher

from otel_lens.loader import Kernel
from otel_lens.model import LensError
from otel_lens.semconv import block, io_uring
from otel_lens.semconv.io_uring import BUFFERS, COMPLETION, OPERATION, SUBMISSION
from otel_lens.signals.io_uring.facts import Submitter

PROBES = "io_uring,block"
SETTINGS = {"io_uring.slow": "1h"}
SIZE = 8192
everywhere = pytest.mark.portable
from_6_1 = pytest.mark.portable("6.1", "6.12")

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def disk():
    with disks.loop() as disk:
        yield disk


def scenario(name, *arguments):
    return [sys.executable, "-I", "-S", PROGRAMS / "io_uring.py", name, *arguments]


def counts(seen, event):
    """By operation, or by operation and error."""
    found = {}
    for tally in seen.of(event):
        key = " ".join(
            tally.attributes[name] for name in (OPERATION, "error.type") if name in tally.attributes
        )
        found[key] = found.get(key, 0) + tally.totals.count
    return found


def reading(seen, metric):
    return sum(one.value for one in seen.readings if one.metric == metric)


def assert_nothing_is_left(watch):
    maps = watch.sensor.shared.kernel.maps
    assert not list(maps["uring_pending"].items())
    assert not any(ring.in_flight for _, ring in maps["uring_rings"].items())


@pytest.mark.parametrize(
    ("operation", "buffers"),
    [
        pytest.param("read", "plain", marks=everywhere),
        pytest.param("read_fixed", "registered", marks=everywhere),
        ("write", "plain"),
        ("readv", "plain"),
    ],
)
def test_known_requests_come_out_exactly(watch, disk, operation, buffers):
    seen = watch(scenario(operation, disk.path))
    assert counts(seen, SUBMISSION) == counts(seen, COMPLETION) == {operation: 23}
    totals = seen.total(COMPLETION, {BUFFERS: buffers})
    assert (totals.size, sum(totals.buckets)) == (23 * SIZE, 23)
    assert seen.total(block.REQUEST, disk.where).busy_ns < totals.busy_ns < seen.duration_ns
    assert {tally.owner.pid for tally in seen.of(COMPLETION)} == {seen.process.pid}
    spans = seen.spans(f"io_uring {operation}")
    assert sum(span.attributes["lens.count"] for span in spans) == 23
    assert sum(span.attributes["lens.io.size"] for span in spans) == 23 * SIZE

    assert reading(seen, io_uring.QUEUE_DEPTH) == 1
    pinned = 23 * SIZE if buffers == "plain" else 0
    assert reading(seen, io_uring.PINNED_PAGES) == pinned // mmap.PAGESIZE
    (submitter,) = (fact for fact in seen.facts if isinstance(fact, Submitter))
    assert (submitter.timed_size, submitter.timed_ns > 0) == (pinned, pinned > 0)
    assert_nothing_is_left(watch)


def test_reads_through_the_page_cache_pin_nothing(watch, disk):
    seen = watch(scenario("cached", disk.path))
    assert seen.total(COMPLETION).size == 23 * SIZE
    assert reading(seen, io_uring.PINNED_PAGES) == 0


@pytest.mark.guest
def test_huge_pages_are_not_pinned_one_by_one(watch, disk):
    reserved = Path("/proc/sys/vm/nr_hugepages")
    reserved.write_text("1")
    try:
        seen = watch(scenario("huge_pages", disk.path))
    finally:
        reserved.write_text("0")
    assert seen.total(COMPLETION, {BUFFERS: "plain"}).size == 23 * SIZE
    assert reading(seen, io_uring.PINNED_PAGES) == 0


@everywhere
@pytest.mark.parametrize("threads", ["workers", "sqpoll"])
def test_the_work_of_the_kernels_threads_is_the_rings_owners(watch, disk, threads):
    seen = watch(scenario(threads, disk.path))
    assert counts(seen, COMPLETION) == {"read": 23}
    assert seen.total(block.REQUEST, disk.where).size == 23 * SIZE
    (owner,) = {tally.owner for tally in seen.of(COMPLETION) + seen.of(block.REQUEST, disk.where)}
    assert (owner.pid, owner.executable) == (seen.process.pid, Path(sys.executable).resolve().name)
    issuers = {span.attributes["lens.thread.tid"] for span in seen.spans("block read", disk.where)}
    assert issuers and owner.pid not in issuers
    polled = sum(fact.polled_requests for fact in seen.facts if isinstance(fact, Submitter))
    assert polled == (23 if threads == "sqpoll" else 0)


@pytest.mark.parametrize("name", ["deep", pytest.param("same_tag", marks=everywhere)])
def test_queue_depth_is_what_each_request_meets(watch, name):
    seen = watch(scenario(name))
    assert counts(seen, COMPLETION) == {"read": 23}
    assert seen.total(COMPLETION).size == 23
    assert reading(seen, io_uring.QUEUE_DEPTH) == sum(range(1, 24)) / 23
    assert_nothing_is_left(watch)


def case(name, submitted, completed, marks=()):
    return pytest.param(name, submitted, completed, id=name, marks=marks)


CHAIN, BROKEN = {"write": 1, "nop": 23}, {"write EBADF": 1, "nop ECANCELED": 23}


@pytest.mark.parametrize(
    ("name", "submitted", "completed"),
    [
        case("fail", {"write": 23}, {"write EBADF": 23}),
        case("malformed", {"other": 1}, {"other EINVAL": 1}, from_6_1),
        case("broken_chain", CHAIN, BROKEN, everywhere),
        case("broken_silent_chain", CHAIN, BROKEN, from_6_1),
        case("silent", {"nop": 24}, {"nop": 1}),
        case("overflow", {"nop": 23}, {"nop": 23}, everywhere),
        case(
            "multishot",
            {"poll_add": 1, "async_cancel": 1},
            {"poll_add": 23, "poll_add ECANCELED": 1, "async_cancel": 1},
            everywhere,
        ),
    ],
)
def test_unusual_requests_are_counted_once_and_leave_nothing(watch, name, submitted, completed):
    seen = watch(scenario(name))
    assert (counts(seen, SUBMISSION), counts(seen, COMPLETION)) == (submitted, completed)
    assert not [drop for drop in seen.drops if drop.probe == "io_uring"]
    assert_nothing_is_left(watch)


def test_a_message_from_another_ring_completes_nothing(watch):
    seen = watch(scenario("message"))
    assert counts(seen, COMPLETION) == {"msg_ring": 1, "read": 1}
    assert seen.total(COMPLETION).size == 1


def test_a_zero_copy_send_is_one_request(watch, netns):
    seen = watch(scenario("zero_copy"))
    assert counts(seen, COMPLETION) == {"send_zc": 23}
    assert seen.total(COMPLETION).size == 23 * 100
    assert_nothing_is_left(watch)


def test_what_a_polling_thread_submits_keeps_the_traceparent(watch, disk):
    trace, parent = "ab" * 16, "cd" * 8
    seen = watch(scenario("sqpoll", disk.path), env={"TRACEPARENT": f"00-{trace}-{parent}-01"})
    assert {span.parent for span in seen.spans("io_uring read")} == {
        (bytes.fromhex(trace), bytes.fromhex(parent))
    }


def test_requests_with_one_user_data_are_told_apart(watch):
    seen = watch(scenario("same_tag_mixed"))
    assert counts(seen, COMPLETION) == {"nop": 23, "read": 1}
    read = seen.total(COMPLETION, {OPERATION: "read"})
    assert read.size == 1 and read.busy_ns > seen.total(COMPLETION, {OPERATION: "nop"}).longest_ns


@everywhere
def test_requests_that_a_process_leaves_behind_end_as_cancelled(watch):
    with watch.start(scenario("abandon")):
        seen = watch.until(lambda seen: seen.total(COMPLETION).count >= 23)
    assert counts(seen, COMPLETION) == {"read ECANCELED": 23}
    assert_nothing_is_left(watch)


def test_a_dead_processs_ring_is_forgotten_and_what_it_lost_is_counted(watch):
    """Past a full completion ring, requests with the same user_data cannot all be matched."""
    seen = watch(scenario("overflow_same_tag"))
    maps = watch.sensor.shared.kernel.maps
    unmatched = 23 - seen.total(COMPLETION, {OPERATION: "nop"}).count
    assert unmatched > 0

    def swept(_):
        watch.probe("io_uring").sweep()
        return not list(maps["uring_rings"].items())

    seen.add(watch.until(swept)).add(watch.read())
    lost = [(drop.reason, drop.count, drop.lossy) for drop in seen.drops if drop.probe == "io_uring"]
    assert lost == [("never_completed", unmatched, True)]
    assert not list(maps["uring_pending"].items())


def test_cpu_time_meets_the_threads_own_clock(watch):
    seen = watch(scenario("spin"))
    # The scheduler brings a running thread's time up to date at each timer tick, 10 ms apart at most.
    assert reading(seen, io_uring.CPU_TIME) == pytest.approx(float(seen.output), abs=0.03)


def test_other_processes_are_not_seen(watch):
    watch.read()
    assert os.spawnv(os.P_WAIT, sys.executable, list(map(str, scenario("fail")))) == 0
    seen = watch.read()
    assert not seen.of(SUBMISSION) and not seen.of(COMPLETION)


def test_a_kernel_that_cannot_be_served_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.setattr(Kernel, "call", lambda *_: 0)
    with pytest.raises(LensError, match="do not tell one request from another") as refusal:
        Watcher({"probes": "io_uring"})
    assert "5.14" in refusal.value.remedy


def test_waiting_and_cancelling_are_no_outliers(disk):
    settings = {"probes": "io_uring", "spans.level": "traced", "io_uring.slow": "10ms"}
    with contextlib.closing(Watcher(settings)) as watch:
        seen = watch(scenario("wait", disk.path))
    expected = {"timeout": 1, "read_fixed": 1, "read": 1, "read ECANCELED": 1, "async_cancel": 1}
    assert counts(seen, COMPLETION) == expected
    assert {span.name for span in seen.intervals} - {"io_uring async_cancel"} == {"io_uring read_fixed"}
