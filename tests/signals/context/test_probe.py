"""Kernel events under the application's own span."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from lab import compile, disks, lens, publishers
from lab.watching import Watcher, python

from otel_lens.cli.check import _process as check_process
from otel_lens.sensor.scope import Targets
from otel_lens.signals.context import probe

PROBES = "tcp"
SETTINGS = {"spans.level": "traced"}
pytestmark = pytest.mark.usefixtures("netns")

TRACE, SPAN = "4b" * 16, "7c" * 8


@pytest.fixture
def port(netns):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as server:
        yield server.getsockname()[1]


@pytest.fixture
def launch(watch):
    """Enters a publisher's context manager so that its program is watched."""

    def launch(request, manager):
        with watch.sensor.scope.launching():
            publisher = manager.__enter__()
        request.addfinalizer(lambda: manager.__exit__(None, None, None))
        return publisher

    watch.read()
    return launch


def found(watch, publisher):
    watch.until(lambda _: watch.sensor.shared.kernel.maps["publishers"].get(publisher.process.pid))


def parents(seen):
    spans = sorted(seen.spans("tcp connect"), key=lambda span: span.start_ns)
    return [span.parent and (span.parent.trace_id.hex(), span.parent.span_id.hex()) for span in spans]


def dropped(seen, reason):
    return sum(drop.count for drop in seen.drops if drop.reason == reason)


@pytest.mark.parametrize(
    "build",
    [pytest.param(b, marks=[pytest.mark.portable] * (b == "tlsdesc_dynamic")) for b in publishers.BUILDS],
)
def test_each_thread_has_its_own_span_in_every_tls_model(request, watch, launch, port, build):
    publisher = launch(request, publishers.start(build))
    publisher.publish("checkout")
    spans = [publisher.span(thread) for thread in range(3)]
    found(watch, publisher)
    for thread in (2, 0, 1, 3):  # the last has never had a span
        publisher.connect(port, thread)
    seen = watch.read()
    assert parents(seen) == [spans[thread][:2] for thread in (2, 0, 1)]
    assert {tally.owner.workload.name for tally in seen.tallies} == {"checkout"}


def test_ddtrace_is_correlated_unchanged(request, watch, launch, port):
    publisher = launch(request, publishers.start_ddtrace("billing"))
    spans = [publisher.span(thread) for thread in range(2)]
    found(watch, publisher)
    for thread in range(2):
        publisher.connect(port, thread)
        publisher.end_span(thread)
        publisher.connect(port, thread)
    seen = watch.read()
    assert parents(seen) == [span[:2] for span in spans]
    assert {span.owner.workload.name for span in seen.spans("tcp connect")} == {"billing"}


def test_the_threads_span_outranks_traceparent_even_when_it_is_not_sampled(request, watch, launch, port):
    environment = {**os.environ, "TRACEPARENT": f"00-{TRACE}-{SPAN}-01"}
    publisher = launch(request, publishers.start("tlsdesc_linked", env=environment))
    publisher.publish()
    found(watch, publisher)
    publisher.connect(port)
    span = publisher.span()
    publisher.connect(port)
    publisher.span(sampled=False)
    publisher.connect(port)
    publisher.connect(1)  # a failure is a span all the same, but not in the trace that was sampled out
    assert parents(watch.read()) == [(TRACE, SPAN), span[:2], None]


def test_a_record_that_is_invalid_or_unmapped_gives_no_parent(request, watch, launch):
    publisher = launch(request, publishers.start("tlsdesc_linked"))
    publisher.publish()
    found(watch, publisher)
    publisher.span(valid=2)
    publisher.connect(1)
    publisher.point_at_unmapped_memory()
    publisher.connect(1)
    seen = watch.read()
    assert parents(seen) == [None, None]
    assert dropped(seen, "context_unmapped") >= 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("torn", "torn"), ("oversized", "oversized"), ("version", "version"), ("unmapped", "unmapped")],
)
def test_a_bad_process_context_gives_no_parent_and_a_counted_reason(request, watch, launch, fault, reason):
    publisher = launch(request, publishers.start("tlsdesc_linked"))
    publisher.publish(fault=fault)
    publisher.span()
    watch.until(lambda seen: dropped(seen, f"context_{reason}"))
    publisher.connect(1)
    assert parents(watch.read()) == [None]


def test_a_context_with_no_threads_or_a_runtimes_own_names_the_service_and_is_no_loss(
    request, watch, launch, port, monkeypatch
):
    monkeypatch.setattr(probe, "_RETRIES_S", (0.01,) * 4)
    schemas = {"plain": None, "go": "go_pprof_labels_v1", "node": "nodejs_v1_dev", "later": "tls_v2"}
    started = {name: launch(request, publishers.start("tlsdesc_linked")) for name in schemas}
    for name, publisher in started.items():
        publisher.publish(name, schema=schemas[name])
        publisher.span()

    def all_named(seen):
        return [publisher.connect(port) for publisher in started.values()] and set(schemas) <= {
            tally.owner.workload.name for tally in seen.tallies
        }

    seen = watch.until(all_named)
    assert [(drop.reason, drop.count) for drop in seen.drops] == [("context_version", 1)]
    assert parents(seen) == []
    for name in "plain", "go", "node":
        finding = check_process(started[name].process.pid)
        assert finding.status == "limited" and f"its resource as `{name}`" in finding.detail
        assert "TRACEPARENT" in finding.remedy and "pgrade" not in finding.remedy

    started["plain"].publish("plain")  # it may announce its threads in an update
    found(watch, started["plain"])


def test_a_process_that_published_before_the_agent_started_is_found(port):
    with publishers.start("general_dynamic_loaded") as publisher:
        publisher.publish()
        span = publisher.span()
        watcher = Watcher({"probes": "tcp"}, Targets(pids=(publisher.process.pid,)))
        try:
            found(watcher, publisher)
            publisher.connect(port)
            assert parents(watcher.read()) == [span[:2]]
        finally:
            watcher.close()


def test_a_publisher_in_its_own_pid_and_mount_namespaces_is_found(request, watch, launch, port):
    apart = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    publisher = launch(request, publishers.start("tlsdesc_dynamic", prefix=apart))
    publisher.publish()
    span = publisher.span()
    watch.until(lambda seen: publisher.connect(port) == 0 and span[:2] in parents(seen))


def test_a_publisher_that_exits_leaves_nothing_behind(watch):
    with watch.sensor.scope.launching(), publishers.start("tlsdesc_linked") as publisher:
        publisher.publish()
        found(watch, publisher)
        publisher.process.send_signal(signal.SIGKILL)
    watch.until(lambda _: not watch.sensor.shared.kernel.maps["publishers"].get(publisher.process.pid))


@pytest.mark.parametrize(
    ("text", "parent", "malformed"),
    [
        (f"00-{TRACE}-{SPAN}-01", (TRACE, SPAN), 0),
        (f"00-{TRACE}-{SPAN}-0b", (TRACE, SPAN), 0),
        (f"01-{TRACE}-{SPAN}-03-later", (TRACE, SPAN), 0),
        (f"00-{TRACE}-{SPAN}-00", None, 0),
        (f"00-{TRACE}-{SPAN}-0a", None, 0),
        (f"00-{'0' * 32}-{SPAN}-01", None, 1),
        (f"00-{TRACE.upper()}-{SPAN}-01", None, 1),
        (f"ff-{TRACE}-{SPAN}-01", None, 1),
        (f"00-{TRACE}-{SPAN}-01-more", None, 1),
        ("1" * 4000, None, 1),
    ],
    ids=lambda value: str(value)[:60],
)
def test_traceparent(watch, port, text, parent, malformed):
    crowd = {f"FILLER_{number}": "x" for number in range(900)}
    connect = python(f"import socket; socket.create_connection(('127.0.0.1', {port}))")
    seen = watch(connect, env={**crowd, "TRACEPARENT": text})
    assert parents(seen) == ([parent] if parent else [])
    assert dropped(seen, "traceparent_malformed") == malformed


@pytest.mark.parametrize("style", ["threads", "asyncio", "uvloop", "forks"])
def test_hundreds_of_concurrent_requests_have_no_wrong_or_missing_parent(tmp_path, style):
    with disks.loop() as disk, socket.create_server(("0.0.0.0", 7000), backlog=1024):
        application = [sys.executable, compile.PROGRAMS / "concurrent_requests.py", style, disk.path]
        recording = lens.run(tmp_path, application, "--probes", "block,tcp")
    requests = [json.loads(line) for line in recording.result.stdout.splitlines()]
    assert len(requests) == (20 if style == "forks" else 300)
    (root,) = (span for span in recording.all_spans if span.name.startswith("run "))

    connects = {
        span.attributes["network.peer.address"]: (span.trace_id, span.parent_id)
        for span in recording.spans("tcp connect")
    }
    expected = {request["during"]: (request["trace"], request["outer"]) for request in requests}
    expected |= {request["afterwards"]: (root.trace_id, root.span_id) for request in requests}
    assert connects == expected

    reads = [span for span in recording.spans("block read") if span.attributes["system.device"] == disk.name]
    assert sorted((span.parent_id, span.attributes["lens.io.size"]) for span in reads) == sorted(
        (request["inner"], request["size"]) for request in requests
    )


def check(pid):
    result = lens.call("check", "--json", "--probes", "tcp", "--pid", str(pid))
    (finding,) = (one for one in json.loads(result.stdout)["checks"] if one["name"] == f"process {pid}")
    assert result.returncode == (finding["status"] == "failed")
    return finding


def test_check_says_whether_a_process_is_correlated():
    with publishers.start("tlsdesc_linked") as publisher:
        silent = check(publisher.pid)
        publisher.publish(fault="version")
        unknown = check(publisher.pid)
    with publishers.start("tlsdesc_linked") as publisher:
        publisher.publish("checkout")
        good = check(publisher.pid)
    assert (silent["status"], unknown["status"], good["status"]) == ("failed", "failed", "ok")
    assert "publishes no context" in silent["detail"] and "TRACEPARENT" in silent["remedy"]
    assert "version" in unknown["detail"] and "Upgrade" in unknown["remedy"]
    assert "`checkout`" in good["detail"]
    assert "no process" in check(publisher.pid)["detail"]


@pytest.mark.parametrize(
    ("variables", "status", "remedy"),
    [
        ({}, "failed", "otel-lens run"),
        ({"TRACEPARENT": f"00-{TRACE}-{SPAN}-01"}, "limited", "otel-lens run"),
        ({"TRACEPARENT": "junk"}, "failed", "32 hex digits"),
    ],
)
def test_check_on_a_python_process_that_publishes_nothing(variables, status, remedy):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python("print(flush=True); open(0).read()"), env=variables, **pipes) as process:
        process.stdout.readline()
        finding = check(process.pid)
    assert finding["status"] == status
    assert remedy in finding["remedy"]
