"""Inputs that once raised, each in its smallest form."""

import io

import pytest
from export import samples
from fuzz import kernel_records
from fuzz.draw import Draw

from otel_lens.model.records import Point
from otel_lens.report import Report
from otel_lens.semconv import METRICS, cuda, memory, mpi, nccl, tcp
from otel_lens.semconv.common import OVERFLOW

ZEROS = Draw(b"")


@pytest.fixture(scope="module")
def records():
    with kernel_records.target() as opened:
        yield opened


@pytest.mark.system
@pytest.mark.parametrize(
    ("event", "error", "detail"),
    [
        (cuda.CALL, 0, {"function": 255}),
        (nccl.CALL, 0, {"function": 255}),
        (mpi.CALL, 0, {"function": 255}),
        (mpi.CALL, 3 << 8, {}),  # from no known ABI
        (memory.RECLAIM, 0, {"cause": 255}),
        (memory.RECLAIM, 0, {"cause": 0}),  # a major fault
    ],
)
def test_a_number_without_a_name_is_counted_and_the_total_stays_whole(records, event, error, detail):
    for table in ("totals", "spans"):
        series, sums = records.add(table, event, ZEROS, **detail)
        series.error, sums.count, sums.busy_ns = error, 23, 10**10
    batch, _ = records.tick()
    (tally,) = batch.tallies
    attributes = {OVERFLOW: True, **({"error.type": "_OTHER"} if error else {})}
    assert (tally.attributes, tally.totals.count, batch.intervals) == (attributes, 23, [])
    assert [(lost.reason, lost.count, lost.lossy) for lost in batch.drops] == [("record_malformed", 23, True)]


@pytest.mark.system
@pytest.mark.parametrize(("reason", "case"), [(1, "listener"), (2, "receiver")])
def test_a_full_socket_without_a_port_gets_its_verdict(records, reason, case):
    records.add("totals", tcp.DROP, ZEROS, reason=reason)[1].count = 23
    (verdict,) = records.tick()[1]
    assert (verdict.kind, verdict.case, verdict.evidence["drops"]) == ("net_drop", case, 23)


def test_a_recorded_drop_with_a_port_but_no_address_is_reported():
    (metric,) = (metric for metric in METRICS.values() if metric.event == tcp.DROP)
    report, text = Report(), io.StringIO()
    attributes = {tcp.REASON: "SOCKET_RCVBUFF", tcp.LOCAL_PORT: 53}
    report.add(Point(metric, samples.OWNER.workload, attributes, 1, 2, 23))
    report.print(text)
    assert "SOCKET_RCVBUFF" in text.getvalue()
