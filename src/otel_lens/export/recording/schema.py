"""As much of OTLP JSON as a report needs. Decoding into types is three times as fast as into dicts."""

from typing import Annotated

from msgspec import DecodeError, Meta, Raw, Struct, ValidationError, json

Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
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


class Pair(_Message):
    key: str = ""
    value: AnyValue | None = None


Pairs = list[Pair] | None


class Named(_Message):
    """A resource, a scope or a span's event."""

    name: str | None = None
    attributes: Pairs = None


class Link(_Message):
    trace_id: str
    span_id: str


class Span(_Message):
    trace_id: str
    span_id: str
    name: str
    start_time_unix_nano: Whole
    end_time_unix_nano: Whole
    parent_span_id: str | None = None
    attributes: Pairs = None
    events: list[Named] | None = None
    links: list[Link] | None = None


class DataPoint(_Message):
    time_unix_nano: Whole
    start_time_unix_nano: Whole = 0
    attributes: Pairs = None
    as_int: Signed | None = None
    as_double: float | None = None
    count: Whole = 0
    sum: float = 0
    max: float | None = None
    bucket_counts: list[Whole] = []
    explicit_bounds: list[float] = []


class Data(_Message):
    data_points: list[DataPoint] | None = None
    aggregation_temporality: int = 0


class Metric(_Message):
    name: str
    sum: Data | None = None
    histogram: Data | None = None
    gauge: Data | None = None


class Scoped(_Message):
    """Its items are decoded only if the scope is ours."""

    scope: Named | None = None
    spans: Raw = Raw(b"null")
    metrics: Raw = Raw(b"null")


class OfResource(_Message):
    resource: Raw = Raw(b"null")
    scope_spans: list[Scoped] | None = None
    scope_metrics: list[Scoped] | None = None


class Request(_Message):
    resource_spans: list[OfResource] | None = None
    resource_metrics: list[OfResource] | None = None
    resource_logs: Raw = Raw()
    resource_profiles: Raw = Raw()


# Not strict, as OTLP writes large integers as strings.
_request = json.Decoder(Request, strict=False).decode
resource = json.Decoder(Named | None, strict=False).decode
spans = json.Decoder(list[Span] | None, strict=False).decode
metrics = json.Decoder(list[Metric] | None, strict=False).decode


def request(line: str) -> Request:
    """Raises EOFError if the line stops being JSON before its request ends, else ValueError."""
    try:
        found = _request(line)
    except DecodeError as error:
        if isinstance(error, ValidationError) or "trailing characters" in str(error):
            raise ValueError(error) from None
        raise EOFError from None
    if found == Request() and line != "{}":
        raise ValueError("no signal")
    return found
