"""Which events become spans: levels, folding and the budget. Totals are the same whatever is chosen."""

import contextlib
import itertools
import os
import socket

import pytest
from lab.watching import Seen, Watcher, python

from otel_lens.semconv.common import OVERFLOW
from otel_lens.semconv.tcp import CONNECT

pytestmark = pytest.mark.usefixtures("netns")

#: Arguments: how many connects, to how many addresses, and the port.
CONNECTS = """
    import socket, sys
    count, addresses, port = map(int, sys.argv[1:])
    for number in range(count):
        with socket.socket() as client:
            client.connect_ex((socket.inet_ntoa((0x7F000001 + number % addresses).to_bytes(4, "big")), port))
"""
TRACED = {**os.environ, "TRACEPARENT": f"00-{'4b' * 16}-{'7c' * 8}-01"}


def watching(**settings):
    settings = {key.replace("_", ".", 1): value for key, value in settings.items()}
    return contextlib.closing(Watcher({"probes": "tcp", "tcp.slow": "1h", **settings}))


@pytest.fixture
def server(netns):
    with socket.create_server(("0.0.0.0", 7000), backlog=4096):
        yield


def events_in(spans):
    return sum(span.attributes["lens.count"] for span in spans)


def dropped(seen, reason):
    return sum(drop.count for drop in seen.drops if drop.reason == reason)


@pytest.mark.parametrize(
    ("level", "plain", "failed", "traced"),
    [("off", 0, 0, 0), ("verdicts", 0, 0, 0), ("traced", 0, 3, 7), ("all", 5, 3, 7)],
)
def test_levels(server, level, plain, failed, traced):
    with watching(spans_level=level) as watch:
        runs = [
            watch(python(CONNECTS, 5, 1, 7000)),
            watch(python(CONNECTS, 3, 1, 1)),
            watch(python(CONNECTS, 7, 1, 7000), env=TRACED),
        ]
    assert [events_in(seen.spans("tcp connect")) for seen in runs] == [plain, failed, traced]
    assert [seen.total(CONNECT).count for seen in runs] == [5, 3, 7]


def test_outliers_stand_alone_even_untraced(server):
    with watching(spans_level="traced", tcp_slow="1ns") as watch:
        spans = watch(python(CONNECTS, 11, 1, 7000)).spans("tcp connect")
    assert [span.attributes["lens.count"] for span in spans] == [1] * 11


def test_a_steady_stream_folds_into_spans_of_at_most_a_second(server):
    program = """
        import socket, time
        for _ in range(230):
            socket.create_connection(("127.0.0.1", 7000)).close()
            time.sleep(0.01)
    """
    with watching() as watch:
        seen = watch(python(program))  # in one long tick, as when the agent is held up
    spans = sorted(seen.spans("tcp connect"), key=lambda span: span.start_ns)
    assert events_in(spans) == 230
    assert 3 <= len(spans) <= 2 + seen.duration_ns / 0.6e9
    assert all(span.end_ns - span.start_ns <= 10**9 for span in spans)
    assert all(one.end_ns <= following.start_ns for one, following in itertools.pairwise(spans))
    assert sum(span.attributes["lens.busy_time"] for span in spans) == pytest.approx(
        seen.total(CONNECT).busy_ns / 1e9
    )


def test_failures_fold_once_the_budget_runs_short():
    with watching(spans_per_second=10) as watch:
        seen = watch(python(CONNECTS, 997, 1, 1))
    spans = seen.spans("tcp connect")
    assert events_in(spans) == 997
    assert 50 <= len(spans) <= 100


def test_the_budget_is_shared_fairly_and_every_event_left_out_is_counted(server):
    with watching(spans_per_second=10) as watch:
        for service, count in (("quiet", 23), ("noisy", 997)):
            variables = {**os.environ, "OTEL_SERVICE_NAME": service}
            program = "/usr/bin/python3" if service == "quiet" else None
            watch.launch(python(CONNECTS, count, count, 7000), env=variables, executable=program).wait()
        seen = watch.read()
    names = [span.owner.workload.name for span in seen.spans("tcp connect")]
    assert (names.count("noisy"), names.count("quiet")) == (77, 23)
    assert dropped(seen, "span_budget") == 997 - 77
    assert seen.total(CONNECT).count == 997 + 23
    assert not any(drop.lossy for drop in seen.drops if drop.reason == "span_budget")


def test_totals_stay_whole_when_the_kernels_table_is_full():
    with watching(spans_level="off") as watch:
        seen = watch(python(CONNECTS, 17_000, 17_000, 1))
    assert seen.total(CONNECT).count == 17_000
    assert seen.total(CONNECT, {OVERFLOW: True}).count == dropped(seen, "series_full") == 17_000 - 16_384


def test_totals_are_exact_while_the_agent_ticks_as_fast_as_it_can():
    with watching() as watch:
        seen, ticks = Seen(0, 0), 0
        clients = [watch.launch(python(CONNECTS, 20_011, 3, 1)) for _ in range(2)]
        while any(client.poll() is None for client in clients):
            seen.add(watch.read())
            ticks += 1
        seen.add(watch.read())
    assert ticks > 1
    assert seen.total(CONNECT).count == sum(seen.total(CONNECT).buckets) == 2 * 20_011
    assert events_in(seen.spans("tcp connect")) + dropped(seen, "span_budget") == 2 * 20_011
