"""What the page keeps of a long stream, and that its figures stay true."""

import gc
import random
import re

import pytest
from export import samples
from export.samples import NOW, SECOND

from otel_lens.lang import translator
from otel_lens.model import Interval, Owner, SpanRef, Workload
from otel_lens.model.records import Point
from otel_lens.report import catalog
from otel_lens.report.html import Page
from otel_lens.report.html.charts import Charts
from otel_lens.report.html.histograms import histograms
from otel_lens.report.html.lanes import SHOWN_LANES
from otel_lens.report.html.series import MOST_SLOTS, SeriesStore
from otel_lens.report.html.traces import KEPT_TRACES, SlowestTraces
from otel_lens.report.html.waterfall import waterfall
from otel_lens.semconv import METRICS, Metric, block, gpu, timeline

_ = translator("en")
MIB, MS = 1 << 20, 10**6


def point(metric, value, second, name="shop", lasted=1, attributes=samples.READ):
    end = NOW + second * SECOND
    return Point(metric, samples.workload(name), attributes, end - lasted * SECOND, end, value)


def span(trace, start, end, name="block read", attributes=samples.READ):
    parent = SpanRef(trace.to_bytes(16, "big"), bytes(8))
    return Interval(name, samples.OWNER, NOW + start, NOW + end, attributes, parent)


def gathered(kind, records):
    result = kind()
    for record in records:
        result.add(record)
    return result


def tops(line):
    """The heights of a stacked chart's steps, from 0 to 100."""
    return [100 - float(top) for top in re.findall(r"V([\d.]+)H", line.path)]


@pytest.mark.parametrize(("seconds", "every"), [(60, 1), (60, 10), (1000, 10), (86_400, 10)])
def test_a_steady_rate_is_flat_however_slots_and_points_line_up(seconds, every):
    points = (point(block.IO, 4 * MIB * every, at, lasted=every) for at in range(0, seconds, every))
    (chart,) = Charts(gathered(SeriesStore, points), _)
    assert chart.ticks[-1].label == "4 MiB"
    assert set(tops(chart.curves[0])) == {100}
    assert min(seconds, MOST_SLOTS / 2) <= len(tops(chart.curves[0])) <= MOST_SLOTS + 1


def test_a_page_of_several_hosts_and_days_says_where_and_when_each_verdict_was():
    elsewhere = Workload("other", "shop", {"host.name": "<node-2>"})
    verdict = samples.verdict(owner=Owner(elsewhere))
    html = gathered(Page, [verdict, point(block.IO, MIB, 200_000)]).html()
    assert "shop, on &lt;node-2&gt;, 2027-01-" in html


def test_a_burst_stays_in_its_place_whatever_the_order():
    points = [point(block.IO, MIB * (1000 if at == 7500 else 1), at) for at in range(10_000)]
    random.Random(1).shuffle(points)
    (chart,) = Charts(gathered(SeriesStore, points), _)
    heights = tops(chart.curves[0])
    assert heights.index(max(heights)) / len(heights) == pytest.approx(0.75, abs=0.02)
    assert chart.curves[0].figure == "11 GiB in all"


def test_a_late_heavy_workload_is_named_among_thousands_and_no_byte_is_lost():
    crowd = [point(block.IO, 1024, at, f"small-{n}") for at in range(4) for n in range(2048)]
    store = gathered(SeriesStore, [*crowd, point(block.IO, 64 * MIB, 5, "late")])
    (chart,) = Charts(store, _)
    assert (chart.curves[0].label.split()[0], chart.curves[0].figure) == ("late", "64 MiB in all")
    assert chart.curves[-1].label == "(others)"
    (track,) = store.by_metric.values()
    assert sum(sum(one.sums.values()) for one in (*track.series.values(), track.others)) == 72 * MIB


def test_a_level_is_a_mean_and_its_line_breaks_where_samples_stop():
    where = {gpu.NAME: "GPU 0", gpu.TASK: "general"}
    times = [*range(300), *range(600, 900)]
    points = (point(gpu.UTILIZATION, 0.25 + at % 2 / 2, at, "otel-lens", attributes=where) for at in times)
    (chart,) = Charts(gathered(SeriesStore, points), _)
    (line,) = chart.curves
    assert (line.label, line.path.count("M")) == ("GPU 0", 2)
    assert line.path.count("V50.00") > 60


def test_one_slow_event_in_a_million_has_a_bar():
    events = [samples.tally(count=10**6, each_ns=40_000), samples.tally(count=1, each_ns=3 * SECOND)]
    (histogram,) = histograms(
        gathered(SeriesStore, (point(block.DURATION, one.totals, 0) for one in events)), _
    )
    quick, slow = histogram.distributions[0].bars
    assert (quick.note, slow.note) == ("1,000,000 took 20 µs to 50 µs", "1 took 2 s to 5 s")
    assert slow.height >= 5 and quick.left < slow.left < 100


def test_every_metric_of_the_catalogue_is_drawn_and_a_new_one_needs_no_edit():
    new = Metric("lens.new.io", "counter", "By", "Bytes through a new thing.", (block.DEVICE,))
    metrics = [*METRICS.values(), new]
    values = {"histogram": samples.tally().totals}
    store = gathered(SeriesStore, (point(one, values.get(one.instrument, 1), 0) for one in metrics))
    charts = {chart.metric: chart for chart in Charts(store, _)}
    assert set(charts) == set(metrics)
    assert (charts[new].title, charts[new].curves[0].label) == ("Bytes through a new thing", "shop · nvme0n1")
    assert {*catalog.chart_titles(), *catalog.minor_chart_titles()} <= set(METRICS)


def test_the_slowest_traces_survive_a_flood_with_all_their_spans():
    durations = random.Random(2).sample(range(1000, 10**9), 30_000)
    traces = SlowestTraces()
    for n, duration in enumerate(durations):
        traces.add(span(0, n * SECOND, n * SECOND + 1000))  # as the trace of a run goes on throughout
        traces.add(span(n + 1, 0, 500))
        traces.add(span(n + 1, 0, duration, timeline.BUDGET_SPAN, {}))
    *requests, run = traces.slowest()
    assert [one.duration_ns for one in requests] == sorted(durations, reverse=True)[: KEPT_TRACES[True]]
    assert {one.spans for one in requests} == {2}
    (row,) = waterfall(run).rows
    assert (row.lane.events, row.lane.busy_ns) == (30_000, 30_000_000)
    assert len(row.bars) < 100 and row.bars[0][0] == 0 and sum(row.bars[-1][:2]) == pytest.approx(100)


def rows_of(spans):
    (trace,) = gathered(SlowestTraces, spans).slowest()
    return waterfall(trace).rows


def timed(start, end, name, attributes, count=1, busy=None):
    sums = {"lens.count": count, "lens.busy_time": (busy or end - start) / 1e9}
    return span(1, start, end, name, attributes | sums)


def test_a_waterfall_nests_and_counts_what_it_leaves_out():
    read = span(1, 250, 750, "file read", {})
    request = span(1, 500, 750)
    request.parent = read.ref
    failure = span(1, 900, 1000, "tcp connect", samples.REFUSED)
    crowd = [span(1, 0, 10, f"io_uring {n}", {}) for n in range(500)]
    (trace,) = gathered(SlowestTraces, [request, failure, *crowd, read]).slowest()
    drawn = waterfall(trace)
    assert [(row.name, row.depth, row.error, row.bars) for row in drawn.rows[-3:]] == [
        ("file read", 0, "", [(25, 50, 1)]),
        ("block read", 1, "", [(50, 25, 1)]),
        ("tcp connect", 0, "ECONNREFUSED", [(90, 10, 1)]),
    ]
    assert drawn.left_out == 503 - SHOWN_LANES


def test_nested_budgets_are_not_added_up():
    nested = [span(1, MS, 700 * MS, timeline.BUDGET_SPAN, {}), span(1, 0, 701 * MS, timeline.BUDGET_SPAN, {})]
    (row,) = rows_of(nested)
    assert (row.lane.busy_ns, row.summed_ns, row.extent_ns) == (701 * MS, 0, 0)
    assert "1.4 s" not in gathered(Page, nested).html()


def test_events_at_once_take_their_time_once():
    (row,) = rows_of([timed(0, SECOND, "block read", samples.READ) for _ in range(8)])
    assert (row.lane.busy_ns, row.summed_ns) == (SECOND, 8 * SECOND)


def test_the_costliest_rows_are_shown_however_many_files_share_the_cost():
    def absent(n):
        return {"file.path": f"/lib/{n}", "error.type": "ENOENT"}

    opens = [timed(n * MS, n * MS + 5000, "file open", absent(n)) for n in range(300)]
    syncs = [timed(n * 10 * MS, (n * 10 + 4) * MS, "file fsync", {"file.path": f"/{n}"}) for n in range(200)]
    slow = timed(2 * SECOND, 3 * SECOND, "file fsync", {"file.path": "/journal"})
    others = [timed(0, 50 * MS, f"io_uring {n}", {}) for n in range(SHOWN_LANES - 3)]
    spans = [*opens, *syncs, slow, *others]
    random.Random(3).shuffle(spans)
    rows = [row for row in rows_of(spans) if row.name.startswith("file")]
    assert [(row.name, row.detail, row.lane.events, round(row.lane.busy_ns / 1000)) for row in rows] == [
        ("file fsync", "", 200, 800_000),
        ("file open", "", 300, 1500),
        ("file fsync", "/journal", 1, 1_000_000),
    ]


def test_folded_events_show_their_busy_time_apart_from_their_extent():
    def to(port):
        return {"network.peer.address": "10.2.0.7", "network.peer.port": port}

    folded = [timed(n * SECOND, (n + 1) * SECOND, "tcp connect", to(80), 100, 2.4 * MS) for n in range(17)]
    many, one = rows_of([*folded, timed(SECOND, 2 * SECOND, "tcp connect", to(5432))])
    assert (many.detail, one.detail) == ("10.2.0.7:80", "10.2.0.7:5432")
    assert (many.lane.busy_ns, many.extent_ns) == (pytest.approx(40.8 * MS), 17 * SECOND)
    assert [bar.busy for bar in many.bars] == pytest.approx([0.0024] * 17)
    html = gathered(Page, folded).html()
    assert html.count('<rect class="extent"') == html.count("<rect") == 17
    assert "<b>41 ms</b> <span>in 17 s</span>" in html


def test_what_is_held_does_not_grow():
    page, totals = Page(), samples.tally().totals

    def objects_after(seconds):
        for at in seconds:
            page.add(point(block.DURATION, totals, at))
            page.add(span(at, 0, at))
            page.add(span(0, at * SECOND, at * SECOND + 1, attributes={"file.path": str(at)}))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(1, 12_000))
    assert objects_after(range(12_000, 36_000)) < before + 1000


@pytest.mark.parametrize("number", [0, -1, 1e-300, 2**63, float("nan"), float("inf"), "text"])
def test_odd_numbers_and_times_still_make_a_page(number):
    attributes = dict.fromkeys(("lens.count", "lens.busy_time", *timeline.TIME.values()), number)
    backwards = span(1, 5, 0, timeline.BUDGET_SPAN, attributes)
    own_parent = span(2, 0, 0)
    own_parent.parent = own_parent.ref
    records = [backwards, own_parent]
    if isinstance(number, int) or number == 1e-300:  # the reader lets no others into a point
        for metric in block.IO, gpu.POWER, gpu.UTILIZATION, timeline.SPAN_TIME:
            records += [Point(metric, samples.AGENT, {}, 0, at, number) for at in (0, NOW, 2**64 - 1)]
    page = gathered(Page, records).html()
    assert page.count('class="card trace"') == 2
    assert not re.search(r"\b(nan|inf)\b", page)
