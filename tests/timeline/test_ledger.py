"""The ledger on logs made by hand, and on hostile ones."""

import contextlib
import fcntl
import os
import random

import pytest

from otel_lens.timeline import ledger as module
from otel_lens.timeline.ledger import Ledger
from otel_lens.timeline.logs import LoggedProcess
from otel_lens.timeline.sieve import Sieve
from otel_lens.timeline.span_log import HEADER, RECORD, SpanCurrent, SpanEnded, SpanLog, SpanStarted
from otel_lens.timeline.span_log_layout import END, MAGIC, START, VERSION
from otel_lens.timeline.waits import Waits
from otel_lens.workload import memfd

UNIX, LATER = 10**18, 10**9


def start(time, span, parent=None):
    return SpanStarted(time, 1, bytes(16), span, parent, False, UNIX + time, False)


def end(time, span, began):
    return SpanEnded(time, 1, bytes(16), span, None, False, UNIX + began, UNIX + time, False)


def wait(part, since, woken, until):
    return Waits(1, (part, ""), woken - since, until - woken, since, since, woken, until)


def settled(ledger, cut=LATER):
    return {
        budget.span.span_id: ({part: ns for (part, _), ns in budget.causes.items() if ns}, budget.partial)
        for budget in ledger.settle(cut, {})
    }


def test_a_span_that_ends_after_the_cut_waits_for_the_kernels_next_sums():
    ledger = Ledger(10, 0)
    ledger.read([start(100, b"a"), SpanCurrent(110, 1, b"a"), SpanCurrent(200, 1, None), end(200, b"a", 100)])
    assert not settled(ledger, 150)
    ledger.spans[b"a"].waited.add(wait("disk", 120, 170, 175))
    assert settled(ledger) == {b"a": ({"await": 10, "cpu": 35, "disk": 50, "runqueue": 5}, False)}
    assert not ledger.spans


@pytest.mark.parametrize("step", [3600 * LATER, -3600 * LATER])
def test_a_step_of_the_clock_is_no_part_of_a_budget(step):
    ledger, ended = Ledger(10, 0), end(200, b"a", 100)._replace(end_unix=UNIX + 200 + step)
    ledger.read([start(100, b"a"), SpanCurrent(100, 1, b"a"), ended])
    (budget,) = ledger.settle(LATER, {})
    assert (budget.start_ns, budget.end_ns) == (ended.end_unix - 100, ended.end_unix)
    assert sum(budget.causes.values()) == budget.causes["cpu", ""] == 100


def test_a_grandchild_that_outlives_its_parent_still_counts():
    ledger = Ledger(10, 0)
    ledger.read([start(0, b"a"), start(0, b"b", b"a"), start(0, b"c", b"b"), SpanCurrent(0, 2, b"c")])
    ledger.read([end(30, b"b", 0), SpanCurrent(80, 2, None), end(80, b"c", 0), end(100, b"a", 0)])
    found = settled(ledger)
    assert (found[b"b"][0], found[b"a"][0]) == ({"cpu": 30}, {"cpu": 80, "await": 20})


def test_time_that_was_not_watched_is_never_called_computing():
    ledger = Ledger(10, 150)
    ledger.read([start(0, b"old"), end(100, b"old", 0), start(100, b"a"), SpanCurrent(100, 1, b"a")])
    ledger.read([end(200, b"a", 100), start(200, b"b"), SpanCurrent(200, 1, b"b")])
    ledger.forget()
    ledger.read([end(300, b"b", 200)])
    assert settled(ledger) == {b"a": ({"other": 100}, True), b"b": ({"other": 100}, True)}


def name(number):
    return number.to_bytes(8, "big")


def test_spans_that_never_end_share_one_cap_and_the_worst_process_pays():
    ledgers = [Ledger(10, 0) for _ in range(3)]
    for ledger, count in zip(ledgers, (5, module.MOST_OPEN - 10, 100), strict=True):
        ledger.read(start(n, name(n)) for n in range(count))
    assert module.make_room(ledgers) == module.MOST_OPEN - 10
    assert [len(ledger.spans) for ledger in ledgers] == [5, 0, 100]


def test_ancestors_that_end_before_too_many_descendants_are_partial():
    ledger = Ledger(10, 0)
    ledger.read(start(0, name(n), name(n - 1)) for n in range(1, 11))
    ledger.read(start(0, name(100 + n), name(10)) for n in range(module.MOST_COPIES // 3))
    ledger.read([SpanCurrent(0, 1, name(100)), *(end(100, name(n), 0) for n in range(10, 0, -1))])
    assert list(settled(ledger).values()) == [({"cpu": 100}, False)] * 3 + [({"other": 100}, True)] * 7


def test_only_the_slowest_get_budgets_and_theirs_are_whole():
    one, other = Ledger(10, 0), Ledger(10, 0)
    one.read([start(0, b"slow"), start(0, b"child", b"slow"), start(0, b"late", b"slow")])
    one.read([SpanCurrent(0, 1, b"child"), end(40, b"child", 0), SpanCurrent(40, 1, b"late")])
    one.read([end(100, b"slow", 0), end(101, b"late", 90)])
    other.read([start(0, b"fast"), start(0, b"its", b"fast"), end(5, b"its", 0), end(50, b"fast", 0)])
    assert module.keep_slowest([one, other], LATER, 1) == 3
    assert not other.spans and not other.unsettled
    one.spans[b"child"].waited.add(wait("disk", 0, 40, 40))
    one.spans[b"late"].waited.add(wait("sleep", 40, 100, 100))
    assert settled(one) == {b"slow": ({"disk": 40, "sleep": 60}, False)}


def logged(rows):
    """A process whose log holds these records: kind, span, parent and duration."""
    fd = memfd.create("log")
    os.write(fd, HEADER.pack(MAGIC, VERSION, RECORD.size, len(rows) + 1, 1, len(rows), b""))
    for n, (kind, span, parent, ns) in enumerate([*rows, (0, 0, 0, 0)]):
        ids = name(span), name(parent), b""
        os.write(fd, RECORD.pack(n + 1, kind << 24, n, *ids, UNIX, UNIX + ns if kind == END else 0))
    fcntl.fcntl(fd, memfd.ADD_SEALS, memfd.SEAL_SHRINK)
    return LoggedProcess(1, SpanLog(fd), Ledger(10, 0), Sieve(10))


def test_a_flood_under_one_root_is_cut_short_and_counted():
    children = [(kind, n, 1, 5) for n in range(2, 102) for kind in (START, END)]
    process = logged([(START, 1, 0, 0), *children, (END, 1, 0, 1000)])
    with contextlib.closing(process.log):
        assert process.read(50, 100)["span_log_excess"] == 152
    assert settled(process.ledger) == {name(1): ({"other": 1000}, True)}


def test_spans_that_cannot_be_sent_are_counted_without_being_parsed():
    process = logged([(kind, n, 0, n) for n in range(1, 101) for kind in (START, END)])
    with contextlib.closing(process.log):
        refused = process.read(1000, 3)["span_budget"]
    assert process.load <= 8
    assert refused + module.keep_slowest([process.ledger], LATER, 3) == 87
    assert list(settled(process.ledger)) == [name(98), name(99), name(100)]


@pytest.mark.parametrize("seed", range(20))
def test_any_log_gives_parts_that_add_up(seed):
    chance, ledger, budgets = random.Random(seed), Ledger(10, 0), []
    for now in range(1000, 100_000, 50):
        time = chance.choice([now] * 9 + [chance.randrange(now)])
        span, other = (bytes([chance.randrange(12)]) for _ in range(2))
        switch = SpanCurrent(time, chance.randrange(4), chance.choice([span, None]))
        ledger.read(
            [chance.choice([start(time, span, other), end(time, span, chance.randrange(now)), switch])]
        )
        if span in ledger.spans:
            instants = sorted(now + chance.randrange(-900, 900) for _ in range(3))
            ledger.spans[span].waited.add(wait(chance.choice(["disk", "lock"]), *instants))
        if chance.random() < 0.1:
            module.keep_slowest([ledger], now, 2)
            budgets += ledger.settle(now, {})
    assert budgets
    for budget in budgets:
        assert sum(budget.causes.values()) == budget.end_ns - budget.start_ns
        assert min(budget.causes.values()) >= 0
