from dataclasses import replace
from io import StringIO

import pytest
from export.samples import AGENT, NOW, OWNER, READ, REFUSED, SECOND, batch, interval, tally, workload

from otel_lens.export import metrics as limits
from otel_lens.export.metrics import Metrics
from otel_lens.model import Batch, Owner, Reading
from otel_lens.report import Report
from otel_lens.semconv import METRICS, Metric, block, common, process, tcp
from otel_lens.workload import identify

OVERFLOW = {"otel.metric.overflow": True}


def totals_after(metrics, added, metric):
    metrics.add_batch(added)
    return [point for point in metrics.collect(added.end_ns)[1] if point.metric is metric]


def test_totals_run_on_across_processes_and_quiet_spells():
    metrics = Metrics(AGENT)
    totals_after(metrics, batch(0, tallies=[tally(), tally(owner=Owner(OWNER.workload, 1))]), block.IO)
    totals_after(metrics, batch(1, tallies=[tally()]), block.IO)
    (point,) = totals_after(metrics, batch(2), block.IO)
    assert (point.value, point.start_ns, point.time_ns) == (69 * 4096, NOW - SECOND, NOW + 2 * SECOND)
    assert point.attributes == {"system.device": "nvme0n1", "disk.io.direction": "read"}


def test_the_batch_is_left_as_it_was():
    metrics, given = Metrics(AGENT), batch(tallies=[tally(), tally()])
    totals_after(metrics, given, block.IO)
    assert given.tallies == [tally(), tally()]


def test_a_tally_without_a_required_attribute_is_left_out():
    flush = batch(tallies=[tally(attributes={block.DEVICE: "sda", block.OPERATION: "flush"})])
    assert totals_after(Metrics(AGENT), flush, block.IO) == []
    assert totals_after(Metrics(AGENT), flush, block.DURATION)[0].value.count == 23


def test_a_new_signal_needs_only_its_declaration(monkeypatch):
    declared = Metric("lens.new.time", "counter", "s", "", ("kind",), event="new", measure="busy_time")
    monkeypatch.setitem(METRICS, declared.name, declared)
    (point,) = totals_after(Metrics(AGENT), batch(tallies=[tally("new", {"kind": "a", "b": 1})]), declared)
    assert (point.attributes, point.value) == ({"kind": "a"}, 0.069)


def test_readings_add_up_for_a_counter_and_replace_for_a_level():
    for instrument, expected in {"counter": [8], "gauge": [3], "updowncounter": [3]}.items():
        metrics, metric = Metrics(AGENT), Metric("m", instrument, "1", "")
        metrics.add_batch(batch(0, readings=[Reading(metric, AGENT, {}, 5)]))
        points = totals_after(metrics, batch(1, readings=[Reading(metric, AGENT, {}, 3)]), metric)
        assert [point.value for point in points] == expected
        assert len(totals_after(metrics, batch(2), metric)) == (instrument == "counter")


def retransmits(owners, ports):
    return [
        tally(
            tcp.RETRANSMIT,
            {tcp.PEER_ADDRESS: "10.0.0.1", tcp.PEER_PORT: port},
            owner=Owner(workload(f"w{n}")),
        )
        for n in range(owners)
        for port in range(ports)
    ]


def test_series_past_a_metrics_limit_overflow():
    points = totals_after(Metrics(AGENT), batch(tallies=retransmits(1, 500)), tcp.RETRANSMITS)
    assert len(points) == limits.SERIES_OF_ONE_METRIC + 1
    assert (points[-1].attributes, points[-1].value) == (OVERFLOW, 300 * 23)


def test_totals_stay_whole_past_every_limit_and_room_returns():
    metrics = Metrics(AGENT)
    points = totals_after(metrics, batch(tallies=retransmits(1500, 10)), tcp.RETRANSMITS)
    assert sum(point.value for point in points) == 15_000 * 23
    assert len(points) <= limits.SERIES + limits.WORKLOADS
    assert len({point.workload for point in points}) == limits.WORKLOADS + 1
    assert [(p.attributes, p.value) for p in points if p.workload == AGENT] == [(OVERFLOW, 5000 * 23)]

    totals_after(metrics, Batch(NOW + 601 * SECOND, 601 * SECOND), tcp.RETRANSMITS)
    (point,) = totals_after(metrics, batch(602, tallies=[tally(tcp.RETRANSMIT, REFUSED)]), tcp.RETRANSMITS)
    assert (point.workload, point.start_ns) == (OWNER.workload, NOW + 601 * SECOND)
    assert point.attributes[tcp.PEER_PORT] == 6379


def connects(ports, count=1, **more):
    return [
        tally(tcp.CONNECT, {tcp.PEER_ADDRESS: "10.0.0.1", tcp.PEER_PORT: port, **more}, count)
        for port in ports
    ]


def test_failures_past_the_limit_keep_their_error_and_are_counted_and_reported():
    metrics, report, text = Metrics(AGENT), Report(), StringIO()
    refused = {common.ERROR_TYPE: "ECONNREFUSED"}
    metrics.add_batch(batch(tallies=connects(range(1, 251)) + connects([999], 100, **refused)))
    points, _ = metrics.collect(NOW)
    assert [(p.attributes, p.value.count) for p in points if OVERFLOW.keys() & p.attributes] == [
        (OVERFLOW, 50),
        (OVERFLOW | refused, 100),
    ]
    for point in points:
        report.add(point)
    report.print(text)
    rows = [line.split() for line in text.getvalue().splitlines()]
    assert ["(others)", "150", "100", "ECONNREFUSED"] in [row[:4] for row in rows]
    assert ["export", "metric_overflow", "150"] in rows


def test_kinds_of_failure_in_overflow_are_bounded_and_stay_failures():
    failures = [one for n in range(500) for one in connects([1], **{common.ERROR_TYPE: str(n)})]
    points = totals_after(Metrics(AGENT), batch(tallies=failures), tcp.CONNECT_DURATION)
    assert len(points) == 221
    assert (points[-1].attributes, points[-1].value.count) == (OVERFLOW | {"error.type": "_OTHER"}, 280)


def test_a_crash_in_a_workload_past_the_limit_is_still_a_crash(monkeypatch):
    monkeypatch.setattr(limits, "WORKLOADS", 0)
    crash = tally(process.EXIT, {process.OUTCOME: "crash", process.SIGNAL: "SIGSEGV"})
    (point,) = totals_after(Metrics(AGENT), batch(tallies=[crash]), process.LIFETIME)
    assert (point.workload, point.attributes) == (AGENT, OVERFLOW | {process.OUTCOME: "crash"})


def test_the_kernels_overflow_is_an_overflow_series_and_is_not_counted_again():
    metrics, attributes = Metrics(AGENT), OVERFLOW | {common.ERROR_TYPE: "ETIMEDOUT"}
    metrics.add_batch(batch(tallies=[tally(tcp.CONNECT, attributes)]))
    assert [point.attributes for point in metrics.collect(NOW)[0]] == [attributes]


def test_verdicts_and_the_agents_own_series_are_never_capped_and_take_no_room(monkeypatch):
    for name in "WORKLOADS", "SERIES", "SERIES_OF_ONE_METRIC":
        monkeypatch.setattr(limits, name, 1)
    readings = [
        Reading(metric, owner, dict.fromkeys(metric.by, label), 3)
        for metric, owner in [
            (common.INCIDENTS_OPEN, workload("early")),
            (common.INCIDENTS_OPEN, workload("w0")),
            (common.INCIDENTS_OPEN, workload("late")),
            (common.VERDICTS, workload("late")),
            (common.DROPPED, AGENT),
        ]
        for label in "ab"
    ]
    metrics = Metrics(AGENT)
    metrics.add_batch(batch(0, readings=readings[:2]))
    metrics.add_batch(batch(1, tallies=retransmits(2, 1), readings=readings[2:]))
    points, _ = metrics.collect(NOW + SECOND)
    found = [Reading(p.metric, p.workload, p.attributes, p.value) for p in points]
    assert all(reading in found for reading in readings)
    assert {p.workload.name: len(p.attributes) for p in points if p.metric is tcp.RETRANSMITS} == {
        "w0": 2,
        "otel-lens": 1,
    }


def test_ended_series_that_never_arrive_are_bounded_and_counted(monkeypatch):
    monkeypatch.setattr(limits, "ENDED_SERIES", 4)
    metrics = Metrics(AGENT)
    metrics.add_batch(batch(tallies=retransmits(10, 1)))
    metrics.retire(lambda _: True)
    metrics.collect(NOW, delivered=0)
    *ended, dropped = metrics.collect(NOW + SECOND, delivered=0)[1]
    assert [point.workload.name for point in ended] == ["w6", "w7", "w8", "w9"]
    assert (dropped.attributes[common.DROP_REASON], dropped.value) == ("ended_series_full", 6)


def test_a_closed_incidents_zero_is_repeated_until_it_arrives():
    metrics = Metrics(AGENT)
    metrics.add_batch(batch(readings=[Reading(common.INCIDENTS_OPEN, OWNER.workload, {}, 0)]))
    sent = [[point.value for point in metrics.collect(NOW, delivered)[1]] for delivered in (0, 0, 2)]
    assert sent == [[0], [0], []]


def test_each_bucket_keeps_its_longest_exemplar_until_collected():
    spans = [interval(event=block.REQUEST, longest_ns=ns) for ns in (2_100_000, 3_000_000, 2_500_000, 900)]
    other_disk = interval(attributes=READ | {block.DEVICE: "sdb"}, event=block.REQUEST, longest_ns=10**9)
    metrics = Metrics(AGENT)
    metrics.add_batch(batch(tallies=[tally()]))
    metrics.add_exemplars([*spans, other_disk, interval()])
    (point,) = totals_after(metrics, batch(1), block.DURATION)
    assert [exemplar.span for exemplar in point.exemplars] == [spans[1].ref, spans[3].ref]
    assert totals_after(metrics, batch(2), block.DURATION)[0].exemplars == ()


def test_a_series_begins_again_when_the_clock_is_set_back():
    metrics = Metrics(AGENT)
    totals_after(metrics, batch(0, tallies=[tally()]), block.IO)
    (point,) = totals_after(metrics, batch(-3600, tallies=[tally(count=1)]), block.IO)
    assert point.start_ns < point.time_ns == NOW - 3600 * SECOND
    assert point.value == 4096


@pytest.mark.parametrize(("names", "ports", "kept"), [(150, 1, 75), (10, 100, 600)])
def test_one_cgroup_that_varies_its_service_name_leaves_room_for_others(monkeypatch, names, ports, kept):
    def connects_of(cgroup, name, ports):
        owner = Owner(identify({"": f"/system.slice/{cgroup}.service"}, "sh", name))
        return [replace(one, owner=owner) for one in connects(range(1, ports + 1))]

    monkeypatch.setattr(limits, "WORKLOADS", 100)
    monkeypatch.setattr(limits, "SERIES", 800)
    metrics = Metrics(AGENT)
    for second in range(2):  # the shares are counted again at each collection
        flood = [one for n in range(names) for one in connects_of("greedy", f"{second}-{n}", ports)]
        points = totals_after(metrics, batch(second, tallies=flood), tcp.CONNECT_DURATION)
        assert len(points) == kept + 1
    points = totals_after(metrics, batch(2, tallies=connects_of("db", "db", 13)), tcp.CONNECT_DURATION)
    assert [p.attributes[tcp.PEER_PORT] for p in points if p.workload.name == "db"] == list(range(1, 14))
    assert sum(point.value.count for point in points) == 2 * names * ports + 13
