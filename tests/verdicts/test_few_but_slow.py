"""Events that are too few for a p99, but take much of the time."""

from dataclasses import replace

import pytest
from verdicts.batches import APP, MS, NEIGHBOUR, Watch, connects, requests, totals

from otel_lens.model import Tally
from otel_lens.semconv import cpu, dns, file
from otel_lens.signals.cpu.facts import CpuHeld
from otel_lens.verdicts.wording import reworded


def fsyncs(count, ms):
    attributes = {file.OPERATION: "fsync", file.MOUNT_POINT: "/data", file.PATH: "/data/wal"}
    return Tally(file.CALL, APP, attributes, totals(count, ms))


def lookups(count, ms):
    return Tally(dns.LOOKUP, APP, {dns.NAME: "db.example.com"}, totals(count, ms))


def run(*seen, seconds, then_idle=0):
    watch = Watch(whole_life=True)
    return watch.tick(*seen, times=seconds) + watch.tick(times=then_idle) + watch.finish()


def test_fourteen_serial_fsyncs_are_a_caution():
    watch = Watch(whole_life=True)
    (verdict,) = watch.tick(fsyncs(14, 284), ns=4370 * MS) + watch.finish()
    assert (verdict.kind, verdict.level) == ("fsync_slow", "caution")
    assert verdict.summary.endswith("are slow: 14 of 14 took 284 ms on average.")
    assert "14 回のうち 14 件に平均 284 ms かかって" in reworded(verdict, "ja").summary


@pytest.mark.parametrize(
    ("kind", "events", "ms"),
    [
        ("fsync_slow", fsyncs, 150),
        ("dns_slow", lookups, 150),
        ("net_connect_slow", lambda count, ms: connects(count, ms=ms), 250),
        ("disk_slow", requests, 80),
    ],
)
def test_they_count_from_a_fifth_of_the_window(kind, events, ms):
    assert [(one.kind, one.level) for one in run(events(3, ms), seconds=6)] == [(kind, "caution")]
    assert run(events(1, ms), seconds=2, then_idle=8) == []
    assert run(events(9, 9), seconds=6) == []


def test_waits_for_a_cpu_count_too():
    waits = Tally(cpu.WAIT, APP, {}, totals(1, 800))
    (verdict,) = run(waits, CpuHeld(APP, NEIGHBOUR, False, 800 * MS), seconds=4)
    assert (verdict.kind, verdict.level, verdict.evidence["latency"]) == ("cpu_wait", "warning", 0.8)


def test_many_quick_events_do_not_hide_them():
    mixed = totals(400, 0.3)
    mixed.add(totals(2, 300))
    (verdict,) = run(replace(fsyncs(1, 1), totals=mixed), seconds=3)
    assert verdict.evidence["slow_events"] == 6 and verdict.evidence["calls"] == 1206
    assert verdict.evidence["latency"] == pytest.approx(0.3, rel=0.15)


def test_one_lookup_that_takes_seconds_is_a_warning():
    watch = Watch(whole_life=True)
    (verdict,) = watch.tick(times=5) + watch.tick(lookups(1, 5000)) + watch.finish()
    assert verdict.level == "warning" and "1 of 1 took 5 s" in verdict.summary


def test_one_burst_side_by_side_takes_its_time_once():
    watch = Watch()
    assert not watch.tick(times=10) + watch.tick(lookups(40, 150)) + watch.tick(times=10)


@pytest.mark.parametrize("one", [fsyncs(1, 300), lookups(1, 300), connects(1, ms=300), requests(1, 300)])
def test_one_hiccup_in_a_short_run_is_no_alarm(one):
    assert run(one, seconds=1) == []
    assert [verdict.level != "ok" for verdict in run(one, seconds=4)] == [True]
