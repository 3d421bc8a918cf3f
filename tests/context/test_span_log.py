"""The real publisher's log, through the agent's reader."""

import json
import os
import time

import pytest

from otel_lens import context
from otel_lens.timeline import span_log
from otel_lens.timeline.span_log import SpanCurrent, SpanEnded, SpanStarted
from otel_lens.workload.failure import ReadError

PRELUDE = """
import asyncio, contextvars, json, os, threading
from kit import in_child, tracer, trace
def tell(*spans):
    print(json.dumps([[f"{s.context.trace_id:032x}", f"{s.context.span_id:016x}", s.start_time, s.end_time]
                      for s in spans]), flush=True)
"""


@pytest.fixture
def logs_of(python):
    """Runs a script to its end, and only then takes its logs."""
    handover, taken = span_log.Handover(), []

    def run(script):
        output = python("-c", PRELUDE + script, env=context.environment(os.environ, handover.name))
        handed, dropped = handover.receive()
        assert not dropped
        taken.extend(handed)
        told = json.loads(output or "[]")
        return handed, [(bytes.fromhex(trace), bytes.fromhex(span), *times) for trace, span, *times in told]

    yield run
    handover.close()
    for handed in taken:
        handed.log.close()


def whole(log):
    records, dropped = log.drain()
    assert not dropped
    return records


def test_a_short_script_is_read_after_its_exit(logs_of):
    before = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    ((pid, uid, log),), (outer, inner) = logs_of("""
with tracer.start_as_current_span("outer") as outer, tracer.start_as_current_span("inner") as inner:
    pass
tell(outer, inner)
os._exit(0)
""")
    records = whole(log)
    assert (log.pid, uid, log.service_name()) == (pid, os.getuid(), "checkout")
    assert [(type(record), *record[1:]) for record in records] == [
        (SpanStarted, pid, *outer[:2], None, False, outer[2], False),
        (SpanCurrent, pid, outer[1]),
        (SpanStarted, pid, *inner[:2], outer[1], False, inner[2], False),
        (SpanCurrent, pid, inner[1]),
        (SpanCurrent, pid, outer[1]),
        (SpanEnded, pid, *inner[:2], outer[1], False, *inner[2:], False),
        (SpanCurrent, pid, None),
        (SpanEnded, pid, *outer[:2], None, False, *outer[2:], False),
    ]
    times = [before, *(record.time for record in records), time.clock_gettime_ns(time.CLOCK_BOOTTIME)]
    assert times == sorted(times)
    assert whole(log) == []


def test_explicit_times_remote_parents_and_unsampled_spans(logs_of):
    ((_, _, log),), _ = logs_of("""
import logging; logging.disable()
for flags in (0, 1):
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(5, 6, True, trace.TraceFlags(flags)))):
        span = tracer.start_span("after the fact", start_time=1000)
        span.end(3000)
        span.end()
""")
    started, ended = whole(log)
    assert (started.start_unix, started.explicit_time, started.remote_parent) == (1000, True, True)
    assert (ended.start_unix, ended.end_unix, ended.explicit_time) == (1000, 3000, True)
    assert (ended.trace_id, ended.parent_id) == ((5).to_bytes(16, "big"), (6).to_bytes(8, "big"))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_no_thread_holds_a_span_outside_its_life(logs_of, loop):
    ((_, _, log),), _ = logs_of(f"""
import loops, threads, {loop}
{loop}.run(loops.many_tasks())
threads.ended_elsewhere()
""")
    open_spans, holding, ended = set(), {}, 0
    for record in whole(log):
        if isinstance(record, SpanStarted):
            open_spans.add(record.span_id)
        elif isinstance(record, SpanEnded):
            assert record.span_id not in holding.values()
            open_spans.remove(record.span_id)
            ended += 1
        else:
            assert record.span_id is None or record.span_id in open_spans
            assert record.span_id != holding.get(record.tid)
            holding[record.tid] = record.span_id
    assert (ended, open_spans, set(holding.values())) == (400 * 7 + 1, set(), {None})
    assert len(holding) > 20


def test_a_thread_that_exits_lets_go_of_its_span(logs_of):
    ((pid, _, log),), _ = logs_of("""
from opentelemetry import context
span = tracer.start_span("left attached")
thread = threading.Thread(target=context.attach, args=[trace.set_span_in_context(span)])
thread.start(); thread.join()
""")
    started, held, released = whole(log)
    assert (held.span_id, released.span_id) == (started.span_id, None)
    assert held.tid == released.tid != pid


def test_a_burst_of_workers_each_hand_over_their_own_log(logs_of):
    (parent, *workers), _ = logs_of("""
def work():
    inherited.end()
    with tracer.start_as_current_span("work"):
        pass
with tracer.start_as_current_span("inherited") as inherited:
    for _ in range(53):
        in_child(work)
""")
    inherited = whole(parent.log)[0].span_id
    assert len({worker.log.inode for worker in workers}) == 53
    for pid, _, log in workers:
        records = whole(log)
        assert [(type(it), it.tid) for it in records] == [
            (kind, pid) for kind in (SpanStarted, SpanCurrent, SpanCurrent, SpanEnded)
        ]
        assert (records[0].parent_id, log.service_name()) == (inherited, "checkout")


def test_overflow_is_counted(logs_of):
    ((_, _, log),), _ = logs_of("""
with tracer.start_as_current_span("busy"):
    for _ in range(50_000):
        contextvars.Context().run(int)
""")
    records, dropped = log.drain()
    assert len(records) + dropped.total() == 100_004
    assert len(records) == span_log.MAX_CAPACITY - 1
    assert isinstance(records[-1], SpanEnded)


def test_nobody_listens(python):
    assert python("threads.py", "nested", env=context.environment(os.environ, f"gone-{os.getpid()}")) == "ok"


@pytest.mark.system
@pytest.mark.parametrize("daemonize", ["", "os.closerange(3, 100)"])
def test_found_in_a_running_process_and_drained_after_it(application, daemonize):
    process = application(f"""{PRELUDE}
{daemonize}
with tracer.start_as_current_span("request"):
    print(flush=True)
    input()
""")
    process.stdout.readline()
    log = span_log.find(process.pid)
    assert [type(record) for record in whole(log)] == [SpanStarted, SpanCurrent]
    assert os.fstat(log._fd).st_blocks * 512 <= 2 << 20  # One page, which may be a huge one.
    process.communicate("\n")
    assert [type(record) for record in whole(log)] == [SpanCurrent, SpanEnded]
    log.close()
    with pytest.raises(ReadError, match="has exited"):
        span_log.find(process.pid)


def test_a_process_without_a_log(application):
    process = application("print(flush=True); input()")
    process.stdout.readline()
    assert span_log.find(process.pid) is None
