"""The ledger on logs made by hand, and on hostile ones."""

import random

import pytest

from otel_lens.probes.time_budget import ledger as module
from otel_lens.probes.time_budget.ledger import Ledger
from otel_lens.probes.time_budget.waits import Waits
from otel_lens.workload.span_log import Current, Ended, Started

UNIX, LATER = 10**18, 10**9


def start(time, span, parent=None):
    return Started(time, 1, bytes(16), span, parent, False, UNIX + time, False)


def end(time, span, began):
    return Ended(time, 1, bytes(16), span, None, False, UNIX + began, UNIX + time, False)


def wait(part, since, woken, until):
    return Waits(1, (part, ""), woken - since, until - woken, since, since, woken, until)


def settled(ledger, cut=LATER):
    return {
        budget.span.span_id: ({part: ns for (part, _), ns in budget.causes.items() if ns}, budget.partial)
        for budget in ledger.settle(cut, {})
    }


def test_a_span_that_ends_after_the_cut_waits_for_the_kernels_next_sums():
    ledger = Ledger(10, 0)
    ledger.read([start(100, b"a"), Current(110, 1, b"a"), Current(200, 1, None), end(200, b"a", 100)])
    assert not settled(ledger, 150)
    ledger.spans[b"a"].waited.add(wait("disk", 120, 170, 175))
    assert settled(ledger) == {b"a": ({"await": 10, "cpu": 35, "disk": 50, "runqueue": 5}, False)}
    assert not ledger.spans


def test_a_grandchild_that_outlives_its_parent_still_counts():
    ledger = Ledger(10, 0)
    ledger.read([start(0, b"a"), start(0, b"b", b"a"), start(0, b"c", b"b"), Current(0, 2, b"c")])
    ledger.read([end(30, b"b", 0), Current(80, 2, None), end(80, b"c", 0), end(100, b"a", 0)])
    found = settled(ledger)
    assert (found[b"b"][0], found[b"a"][0]) == ({"cpu": 30}, {"cpu": 80, "await": 20})


def test_time_that_was_not_watched_is_never_called_computing():
    ledger = Ledger(10, 150)
    ledger.read([start(0, b"old"), end(100, b"old", 0), start(100, b"a"), Current(100, 1, b"a")])
    ledger.read([end(200, b"a", 100), start(200, b"b"), Current(200, 1, b"b")])
    ledger.forget()
    ledger.read([end(300, b"b", 200)])
    assert settled(ledger) == {b"a": ({"other": 100}, True), b"b": ({"other": 100}, True)}


def test_spans_that_never_end_are_bounded():
    ledger = Ledger(10, 0)
    ledger.read(start(n, n.to_bytes(8, "big"), (n - 1).to_bytes(8, "big")) for n in range(1, 40_000))
    assert len(ledger.spans) <= module.MOST_OPEN and len(ledger.spans) + ledger.evicted == 39_999


@pytest.mark.parametrize("seed", range(20))
def test_any_log_gives_parts_that_add_up(seed):
    chance, ledger, budgets = random.Random(seed), Ledger(10, 0), []
    for now in range(1000, 100_000, 50):
        time = chance.choice([now] * 9 + [chance.randrange(now)])
        span, other = (bytes([chance.randrange(12)]) for _ in range(2))
        switch = Current(time, chance.randrange(4), chance.choice([span, None]))
        ledger.read(
            [chance.choice([start(time, span, other), end(time, span, chance.randrange(now)), switch])]
        )
        if span in ledger.spans:
            instants = sorted(now + chance.randrange(-900, 900) for _ in range(3))
            ledger.spans[span].waited.add(wait(chance.choice(["disk", "lock"]), *instants))
        if chance.random() < 0.1:
            budgets += ledger.settle(now, {})
    assert budgets
    for budget in budgets:
        assert sum(budget.causes.values()) == budget.end_ns - budget.start_ns
        assert min(budget.causes.values()) >= 0
