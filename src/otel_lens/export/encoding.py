"""What OTLP's two encodings share, and the packing of encoded spans and points into requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from otel_lens.export.environment import OtlpSignal
from otel_lens.model import Attributes, Interval, Value, Workload
from otel_lens.model.records import Point
from otel_lens.semconv import Metric
from otel_lens.semconv.common import BOUNDS_NS

#: Under gRPC's 4 MiB a message, and the 1 MiB a line of the Collector's `otlpjsonfile` receiver.
REQUEST_BYTES = 512 * 1024
TEXT_CHARACTERS = 4096
ARRAY_ITEMS = 32

BOUNDS_S = [bound / 1e9 for bound in BOUNDS_NS]
DELTA, CUMULATIVE = 1, 2
KIND_INTERNAL, STATUS_ERROR, SAMPLED = 1, 2, 1

#: A resource's encoded spans under the key None, or its encoded points by metric.
Groups = dict[Metric | None, list[bytes]]
#: What is learnt of a workload after it was identified, for its resource.
ExtraResource = Callable[[Workload], Mapping[str, str]]


class Encoding(Protocol):
    """The modules `otlp_proto` and `otlp_json`."""

    def span(self, interval: Interval, verdict: Attributes | None) -> bytes: ...
    def point(self, point: Point) -> bytes: ...
    def metric(self, metric: Metric, points: list[bytes], temporality: int) -> bytes: ...
    def resource(self, otlp_signal: OtlpSignal, attributes: Attributes, items: list[bytes]) -> bytes: ...
    def request(self, otlp_signal: OtlpSignal, resources: list[bytes]) -> bytes: ...


class EncodedRequest(NamedTuple):
    otlp_signal: OtlpSignal
    body: bytes
    #: Spans or points.
    items: int
    #: A full queue drops it last.
    high_priority: bool = False


def within_limits(value: Value) -> Value:
    """The value within the limits of OTLP and of a request."""
    if isinstance(value, str):
        return value[:TEXT_CHARACTERS]
    if isinstance(value, tuple):
        return value[:ARRAY_ITEMS]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str(value)
    return value


class Packer:
    def __init__(
        self,
        encoding: Encoding,
        shared: Mapping[str, str],
        temporality: int,
        extra_resource: ExtraResource | None = None,
    ) -> None:
        self._extra_resource = extra_resource
        self._encoding = encoding
        self._shared = shared
        self._temporality = temporality

    def spans(self, spans: Iterable[tuple[Interval, Attributes | None]]) -> Iterator[EncodedRequest]:
        encode = self._encoding.span
        return self._pack(
            "traces", ((span.owner.workload, None, encode(span, event)) for span, event in spans)
        )

    def points(self, points: Iterable[Point]) -> Iterator[EncodedRequest]:
        encode = self._encoding.point
        return self._pack("metrics", ((point.workload, point.metric, encode(point)) for point in points))

    def _pack(
        self, otlp_signal: OtlpSignal, items: Iterable[tuple[Workload, Metric | None, bytes]]
    ) -> Iterator[EncodedRequest]:
        pending: dict[str, tuple[Workload, Groups]] = {}
        size = 0
        for workload, metric, item in items:
            if pending and size + len(item) > REQUEST_BYTES:
                yield self._request(otlp_signal, pending.values())
                pending, size = {}, 0
            if workload.instance_id not in pending:
                pending[workload.instance_id] = workload, {}
                size += len(self._resource(otlp_signal, workload, {}))
            groups = pending[workload.instance_id][1]
            if metric not in groups:
                groups[metric] = []
                size += len(self._encoding.metric(metric, [], self._temporality)) if metric else 0
            groups[metric].append(item)
            size += len(item) + 1
        if pending:
            yield self._request(otlp_signal, pending.values())

    def _request(
        self, otlp_signal: OtlpSignal, resources: Iterable[tuple[Workload, Groups]]
    ) -> EncodedRequest:
        body = self._encoding.request(
            otlp_signal, [self._resource(otlp_signal, *resource) for resource in resources]
        )
        return EncodedRequest(
            otlp_signal, body, sum(len(items) for _, groups in resources for items in groups.values())
        )

    def _resource(self, otlp_signal: OtlpSignal, workload: Workload, groups: Groups) -> bytes:
        items: list[bytes] = []
        for metric, members in groups.items():
            items += [self._encoding.metric(metric, members, self._temporality)] if metric else members
        extra_resource = self._extra_resource(workload) if self._extra_resource else {}
        return self._encoding.resource(
            otlp_signal, {**self._shared, **workload.resource, **extra_resource}, items
        )
