"""The parts of OTLP JSON that a report needs. Decoding into types is three times as fast as into dicts."""

import re
from typing import Annotated

from msgspec import DecodeError, Meta, Raw, Struct, ValidationError, json

Unsigned = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Signed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class _Message(Struct, rename="camel", gc=False):
    pass


class AnyValue(_Message):
    string_value: str | None = None
    int_value: Signed | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: "ArrayValue | None" = None


class ArrayValue(_Message):
    values: list[AnyValue] | None = None


class KeyValue(_Message):
    key: str = ""
    value: AnyValue | None = None


KeyValues = list[KeyValue] | None


class Named(_Message):
    """A resource, a scope or a span's event."""

    name: str | None = None
    attributes: KeyValues = None


class Link(_Message):
    trace_id: str
    span_id: str


class OtlpSpan(_Message):
    trace_id: str
    span_id: str
    name: str
    start_time_unix_nano: Unsigned
    end_time_unix_nano: Unsigned
    parent_span_id: str | None = None
    attributes: KeyValues = None
    events: list[Named] | None = None
    links: list[Link] | None = None


class DataPoint(_Message):
    time_unix_nano: Unsigned
    start_time_unix_nano: Unsigned = 0
    attributes: KeyValues = None
    as_int: Signed | None = None
    as_double: float | None = None
    count: Unsigned = 0
    sum: float = 0
    max: float | None = None
    bucket_counts: list[Unsigned] = []
    explicit_bounds: list[float] = []


class MetricData(_Message):
    """A Sum, Histogram or Gauge message."""

    data_points: list[DataPoint] | None = None
    aggregation_temporality: int = 0


class OtlpMetric(_Message):
    name: str
    sum: MetricData | None = None
    histogram: MetricData | None = None
    gauge: MetricData | None = None


class ScopeItems(_Message):
    """A ScopeSpans or ScopeMetrics message. Its items stay undecoded until the scope is known to be ours."""

    scope: Named | None = None
    spans: Raw = Raw(b"null")
    metrics: Raw = Raw(b"null")


class ResourceItems(_Message):
    """A ResourceSpans or ResourceMetrics message."""

    resource: Raw = Raw(b"null")
    scope_spans: list[ScopeItems] | None = None
    scope_metrics: list[ScopeItems] | None = None


class OtlpRequest(_Message):
    """An export request. Logs and profiles are listed so that their lines are skipped, not refused."""

    resource_spans: list[ResourceItems] | None = None
    resource_metrics: list[ResourceItems] | None = None
    resource_logs: Raw = Raw()
    resource_profiles: Raw = Raw()


# Not strict, as OTLP writes large integers as strings.
_request = json.Decoder(OtlpRequest, strict=False).decode
resource = json.Decoder(Named | None, strict=False).decode
spans = json.Decoder(list[OtlpSpan] | None, strict=False).decode
metrics = json.Decoder(list[OtlpMetric] | None, strict=False).decode


def request(line: str) -> OtlpRequest:
    """Decodes one line of a recording.

    Raises EOFError if the line stops being JSON before its request ends, as a line that was cut off does.
    Raises ValueError for any other line that is not exactly one request.
    """
    try:
        found = _request(line)
    except DecodeError as error:
        if isinstance(error, ValidationError) or not _is_unfinished(line):
            raise ValueError(error) from None
        raise EOFError from None
    if found == OtlpRequest() and line != "{}":
        raise ValueError("no signal")
    return found


def _is_unfinished(line: str) -> bool:
    """Returns whether the line opens an object and never closes it. A crash may leave zeros in its place."""
    depth, in_string = 0, False
    for match in re.finditer(r'\\.|["{}]', line):
        if match[0] == '"':
            in_string = not in_string
        elif not in_string and match[0] in ("{", "}"):
            depth += 1 if match[0] == "{" else -1
            if depth == 0:
                return False
    return line.startswith(("{", "\0"))
