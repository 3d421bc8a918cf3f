"""Spans exported a CPU-second, beside the SDK's own pipeline. Needs no privileges.

Each side makes the same block spans and sends them to loopback as protobuf over HTTP, in its own process.

    .venv/bin/python benchmarks/spans.py
"""

import functools
import os
import random
import statistics
import sys
import time

import measure
from lab.receiver import Receiver
from measure import Row, Target

PAIRS, SPANS = 20, 1000
PROCESS = {"process.pid": 4242, "process.executable.name": "python3"}
READ = {"system.device": "nvme0n1", "disk.io.direction": "read", "lens.block.operation": "read"}


def observations():
    """As a probe gives them: the same few attributes, and times that never repeat."""
    for _ in range(SPANS):
        times = {"lens.busy_time": random.random(), "lens.block.queue_time": random.random()}
        yield READ | {"lens.count": 1, "lens.io.size": 4096} | times, time.time_ns()


def sdk():
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer = provider.get_tracer("otel-lens")
    parent = trace.set_span_in_context(tracer.start_span("request"))

    def send(seen):
        for attributes, end in seen:
            tracer.start_span(
                "block read", parent, attributes=attributes | PROCESS, start_time=end - 5000
            ).end(end)
        provider.force_flush()

    return send


def ours():
    from otel_lens.export import Exporter
    from otel_lens.model import Batch, Interval, Owner, SpanRef, Workload
    from otel_lens.semconv import block

    workload = Workload("id", "checkout", {"service.name": "checkout", "service.instance.id": "id"})
    owner, parent = Owner(workload, *PROCESS.values()), SpanRef(os.urandom(16), os.urandom(8))
    exporter = Exporter(workload, output=None, network=True, metric_interval_s=3600)
    span = functools.partial(
        Interval, "block read", owner, parent=parent, event=block.REQUEST, longest_ns=5000
    )

    def send(seen):
        spans = [span(end - 5000, end, attributes) for attributes, end in seen]
        exporter.export(Batch(time.time_ns(), 10**9, intervals=spans), [])

    return send


def work(send):
    """Answers with its CPU time so far, less that of making up the observations."""
    making = 0
    for line in sys.stdin:
        if line.strip() == "send":
            began = time.thread_time_ns()
            seen = list(observations())
            making += time.thread_time_ns() - began
            send(seen)
        print(time.process_time_ns() - making, flush=True)


def rows():
    def arrived():
        groups = (group for request in backend.requests for group in request.message.resource_spans)
        return sum(len(scope.spans) for group in groups for scope in group.scope_spans) == SPANS

    def turn(process):
        before = measure.ask(process, "time")
        backend.requests.clear()
        measure.ask(process, "send")
        backend.wait(arrived)
        time.sleep(0.01)  # for it to read the answer
        return SPANS * 1e9 / (measure.ask(process, "time") - before)

    with (
        Receiver() as backend,
        measure.worker([sys.executable, __file__, "ours"], backend.env) as lens,
        measure.worker([sys.executable, __file__, "sdk"], backend.env) as peer,
    ):
        own, theirs = measure.alternate(PAIRS, lambda: turn(lens), lambda: turn(peer))
    yield Row(
        f"Spans exported a CPU-second: {statistics.median(own):,.0f}",
        f"the SDK's pipeline: {statistics.median(theirs):,.0f}",
        measure.ratio(own, theirs)._replace(form="{:.1f}×"),
        Target("at least", 10),
        "CPU time",
    )


if __name__ == "__main__":
    work({"ours": ours, "sdk": sdk}[sys.argv[1]]()) if sys.argv[1:] else measure.show(rows())
