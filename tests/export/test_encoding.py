"""Both encodings against the SDK's."""

import json
import math

import pytest
from export.samples import NOW, OWNER, PARENT, READ, REFUSED, interval, tally, verdict, workload
from lab.receiver import REQUESTS, attributes, parse_json
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import Exemplar as SdkExemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_lens import __version__
from otel_lens.export import otlp_json, otlp_proto
from otel_lens.export.encoding import BOUNDS_S, CUMULATIVE, REQUEST_BYTES, Packer
from otel_lens.export.verdict_span import to_span
from otel_lens.model import Owner
from otel_lens.model.records import Exemplar, Point
from otel_lens.semconv import Metric, block

SCOPE = InstrumentationScope("otel-lens", __version__)
RESOURCE = Resource(OWNER.workload.resource)
EVERY_TYPE = {"text": 'é"\\\n☃', "empty": "", "yes": True, "no": False, "one": 1, "zero": 0, "below": -5}
EVERY_TYPE |= {
    "real": 1.0,
    "tiny": 1e-9,
    "endless": math.inf,
    "list": ("a", "b"),
    "none": (),
    "long": "x" * 300,
}


@pytest.fixture(params=[otlp_proto, otlp_json], ids=["protobuf", "json"])
def packer(request):
    return Packer(request.param, {}, CUMULATIVE)


def parsed(request):
    if request.body.startswith(b"{"):
        return parse_json(request.otlp_signal, request.body)
    return REQUESTS[request.otlp_signal].FromString(request.body)


def only_span(message):
    (span,) = message.resource_spans[0].scope_spans[0].spans
    return span


def context(ref):
    return trace.SpanContext(int(ref.trace_id.hex(), 16), int(ref.span_id.hex(), 16), is_remote=False)


@pytest.mark.parametrize(
    "span, event",
    [
        (interval(), None),
        (interval("tcp connect", REFUSED, parent=PARENT), None),
        (interval("odd ☃", EVERY_TYPE, links=(PARENT, PARENT)), None),
        to_span(verdict(examples=(PARENT,), parent=PARENT, incident_id="a", incident_state="opened")),
    ],
)
def test_spans_equal_the_sdks(packer, span, event):
    theirs = ReadableSpan(
        span.name,
        context(span.ref),
        span.parent and context(span.parent),
        RESOURCE,
        {**span.attributes, "process.pid": 4242, "process.executable.name": "python3"},
        events=[Event("lens.verdict", event, span.end_ns)] if event else [],
        links=[trace.Link(context(link)) for link in span.links],
        status=trace.Status(trace.StatusCode["ERROR" if "error.type" in span.attributes else "UNSET"]),
        start_time=span.start_ns,
        end_time=span.end_ns,
        instrumentation_scope=SCOPE,
    )
    expected = encode_spans([theirs])
    # The SDK leaves out the sampled flag, and knows whether a parent is remote.
    only_span(expected).flags = 1
    for link in only_span(expected).links:
        link.flags = 0
    (request,) = packer.spans([(span, event)])
    assert parsed(request) == expected


def test_points_equal_the_sdks(packer):
    totals, cumulative = tally().totals, sdk.AggregationTemporality.CUMULATIVE
    ids = context(PARENT)
    exemplar = SdkExemplar({}, 0.003, NOW - 1, ids.span_id, ids.trace_id)
    histogram = sdk.HistogramDataPoint(
        READ, 1, NOW, 23, 0.069, totals.buckets, BOUNDS_S, None, 0.003, [exemplar]
    )
    cases = [
        (block.IO, 2**40, sdk.Sum([sdk.NumberDataPoint(READ, 1, NOW, 2**40)], cumulative, True)),
        (block.DURATION, totals, sdk.Histogram([histogram], cumulative)),
        (Metric("g", "gauge", "1", "A level."), 0.5, sdk.Gauge([sdk.NumberDataPoint(READ, 1, NOW, 0.5)])),
        (
            Metric("u", "updowncounter", "By", "A sum."),
            -3,
            sdk.Sum([sdk.NumberDataPoint(READ, 1, NOW, -3)], cumulative, False),
        ),
    ]
    scoped = sdk.ScopeMetrics(SCOPE, [sdk.Metric(m.name, m.doc, m.unit, data) for m, _, data in cases], "")
    expected = encode_metrics(sdk.MetricsData([sdk.ResourceMetrics(RESOURCE, [scoped], "")]))
    gauge = expected.resource_metrics[0].scope_metrics[0].metrics[2].gauge
    gauge.data_points[0].start_time_unix_nano = 1  # Optional, and the SDK leaves it out.
    exemplars = (Exemplar(3_000_000, NOW - 1, PARENT),)
    (request,) = packer.points(
        Point(m, OWNER.workload, READ, 1, NOW, value, exemplars) for m, value, _ in cases
    )
    assert parsed(request) == expected


def test_values_that_otlp_cannot_hold_lose_nothing_else(packer):
    odd = {"handle": 2**63, "name": "a\udcffb", "huge": "x" * 10**6, "nan": math.nan}
    (request,) = packer.spans([(interval("run \udcff", odd), None)])
    span = only_span(parsed(request))
    assert span.name == "run ?"
    found = attributes(span)
    assert (found["handle"], found["name"], len(found["huge"])) == (str(2**63), "a?b", 4096)
    assert math.isnan(found["nan"])


def test_a_spans_own_pid_is_not_repeated(packer):
    (request,) = packer.spans([(interval("run sh", {"process.pid": 7}), None)])
    pids = [
        pair.value.int_value for pair in only_span(parsed(request)).attributes if pair.key == "process.pid"
    ]
    assert pids == [7]


@pytest.mark.parametrize("workloads", [1, 6000])
def test_requests_are_split_by_size(packer, workloads):
    spans = [interval(owner=Owner(workload(f"w{n % workloads}"))) for n in range(6000)]
    requests = list(packer.spans((span, None) for span in spans))
    assert len(requests) > 1
    assert max(len(request.body) for request in requests) < REQUEST_BYTES * 1.01  # Length prefixes.
    assert sum(request.items for request in requests) == 6000
    sent = [
        span.span_id
        for request in requests
        for entry in parsed(request).resource_spans
        for span in entry.scope_spans[0].spans
    ]
    assert sent == [span.span_id for span in spans]


def test_json_is_spelt_as_otlp_asks():
    (request,) = Packer(otlp_json, {}, CUMULATIVE).spans([(interval(parent=PARENT), None)])
    span = json.loads(request.body)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert (span["parentSpanId"], span["kind"], span["endTimeUnixNano"]) == ("0001020304050607", 1, str(NOW))
