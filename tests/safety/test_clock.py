"""A guest's clock is set forward and back while `otel-lens run` watches."""

import json
import os
import time

import pytest
from lab import lens
from lab.watching import python

from otel_lens.export.recording import read
from otel_lens.model.records import Point

pytestmark = pytest.mark.guest("6.1")

DAY = 86_400 * 10**9
#: Far longer than the test, and far shorter than a step.
SLACK = DAY // 24
#: After each step it connects to another port, and waits until spans and totals of that are recorded.
STEPS = """
    import json, socket, sys, time
    def in_spans():
        return sum(
            int(attribute["value"]["intValue"])
            for line in open(sys.argv[1]).read().split("\\n")[:-1]
            for group in json.loads(line).get("resourceSpans", ())
            for scope in group["scopeSpans"]
            for span in scope.get("spans", ()) if span["name"] == "tcp connect"
            for attribute in span["attributes"] if attribute["key"] == "lens.count"
        )
    for port, step in enumerate(map(int, sys.argv[2:]), 1):
        time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + step)
        before = time.time_ns()
        for _ in range(23):
            socket.socket().connect_ex(("127.0.0.1", port))
        print([before, time.time_ns()], flush=True)
        while in_spans() < 23 * port:
            time.sleep(0.2)
        for _ in range(2):
            sent = open(sys.argv[1]).read().count("resourceMetrics")
            while open(sys.argv[1]).read().count("resourceMetrics") == sent:
                time.sleep(0.2)
"""


@pytest.fixture
def clock():
    assert "LENS_TEST_GUEST" in os.environ
    offset = time.time_ns() - time.monotonic_ns()
    yield
    time.clock_settime_ns(time.CLOCK_REALTIME, time.monotonic_ns() + offset)


def test_totals_durations_and_stamps_survive_steps_both_ways(clock, netns, tmp_path):
    steps = (0, DAY, -DAY // 2, -2 * DAY)  # the last goes back to before the start
    command = python(STEPS, tmp_path / "recording.jsonl", *steps)
    recording = lens.run(tmp_path, command, "--probes=tcp,process")

    for port, (before, after) in enumerate(map(json.loads, recording.result.stdout.splitlines()), 1):
        spans = [s for s in recording.spans("tcp connect") if s.attributes["network.peer.port"] == port]
        assert sum(span.attributes["lens.count"] for span in spans) == 23
        assert all(before - 10**9 < span.start <= span.end < after + 10**9 for span in spans)
    points = [record for record in read(recording.path) if isinstance(record, Point)]
    connects = [point.value for point in points if point.metric.name == "lens.tcp.connect.duration"]
    assert sum(totals.count for totals in connects) == 23 * len(steps)
    assert max(totals.longest_ns for totals in connects) < SLACK
    assert recording.alarms()
    for span in recording.all_spans:
        assert 0 <= span.end - span.start < SLACK, span
    assert [point for point in points if point.start_ns > point.time_ns] == []
