from export.samples import AGENT, NOW, OWNER, READ, REFUSED, SECOND, batch, interval, tally, workload

from otel_lens.export import metrics as limits
from otel_lens.export.metrics import Metrics
from otel_lens.model import Batch, Owner, Reading
from otel_lens.semconv import METRICS, Metric, block, tcp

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
