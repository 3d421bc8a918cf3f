"""As much of OTLP JSON as a report needs. Decoding into types is three times as fast as into dicts."""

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
    data_points: list[DataPoint] | None = None
    aggregation_temporality: int = 0


class OtlpMetric(_Message):
    name: str
    sum: MetricData | None = None
    histogram: MetricData | None = None
    gauge: MetricData | None = None


class ScopeItems(_Message):
    """Its items are decoded only if the scope is ours."""

    scope: Named | None = None
    spans: Raw = Raw(b"null")
    metrics: Raw = Raw(b"null")


class ResourceItems(_Message):
    resource: Raw = Raw(b"null")
    scope_spans: list[ScopeItems] | None = None
    scope_metrics: list[ScopeItems] | None = None


class OtlpRequest(_Message):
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
    """Raises EOFError if the line stops being JSON before its request ends, else ValueError."""
    try:
        found = _request(line)
    except DecodeError as error:
        if isinstance(error, ValidationError) or "trailing characters" in str(error):
            raise ValueError(error) from None
        raise EOFError from None
    if found == OtlpRequest() and line != "{}":
        raise ValueError("no signal")
    return found
