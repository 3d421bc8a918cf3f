"""Decodes OTLP JSON requests into records. Data from other instrumentation scopes is skipped."""

import logging
import operator
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from msgspec import DecodeError

from otel_lens.export.encoding import BOUNDS_S, DELTA
from otel_lens.export.recording import schema
from otel_lens.export.verdict_span import from_span
from otel_lens.model import Interval, LensError, Owner, SpanRef, Totals, Workload
from otel_lens.model.bounded import BoundedDict
from otel_lens.model.records import Point, Record
from otel_lens.semconv import METRICS, Metric
from otel_lens.semconv.common import EXECUTABLE, PID, SCOPE_NAME, VERDICT_EVENT
from otel_lens.semconv.recording import BASELINE_TIME, FORMAT, FORMAT_VERSION
from otel_lens.semconv.resource import SERVICE_INSTANCE_ID, SERVICE_NAME

log = logging.getLogger(__name__)

#: How many series' running totals are remembered. It is more than one agent ever has at once.
SERIES = 40_000
#: A larger resource is not cached, which bounds the cache's memory.
_USUAL_RESOURCE_BYTES = 4096

#: The time of a series' latest point, and its running total then.
_LatestTotal = tuple[int, int | float | Totals]


def _attributes(pairs: schema.KeyValues) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for pair in pairs or ():
        if (value := pair.value) is None:
            continue
        if value.string_value is not None:
            found[pair.key] = value.string_value
        elif value.int_value is not None:
            found[pair.key] = value.int_value
        elif value.double_value is not None:
            found[pair.key] = value.double_value
        elif value.bool_value is not None:
            found[pair.key] = value.bool_value
        elif value.array_value is not None:
            found[pair.key] = tuple(item.string_value or "" for item in value.array_value.values or ())
    return found


def _workload(encoded: bytes) -> Workload:
    given = schema.resource(encoded) or schema.Named()
    resource = {key: str(value) for key, value in _attributes(given.attributes).items()}
    name = resource.get(SERVICE_NAME, "unknown")
    return Workload(resource.get(SERVICE_INSTANCE_ID, name), name, resource)


_recent_workload = lru_cache(maxsize=1024)(_workload)


def _nanoseconds(seconds: float) -> int:
    return max(0, min(round(seconds * 1e9), 2**96))


def _spans(spans: Iterable[schema.OtlpSpan], workload: Workload) -> Iterator[Record]:
    """Yields a `Verdict` for each span that has a verdict event, and an `Interval` for any other."""
    owners: dict[tuple[int | None, str | None], Owner] = {}
    unhex = bytes.fromhex
    for span in spans:
        attributes = _attributes(span.attributes)
        process = attributes.pop(PID, None), attributes.pop(EXECUTABLE, None)
        owner = owners.get(process) or owners.setdefault(process, Owner(workload, *process))
        trace_id = unhex(span.trace_id)
        interval = Interval(
            span.name,
            owner,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            attributes,
            SpanRef(trace_id, unhex(span.parent_span_id)) if span.parent_span_id else None,
            span_id=unhex(span.span_id),
            own_trace_id=trace_id,
        )
        if span.links:
            interval.links = tuple(SpanRef(unhex(link.trace_id), unhex(link.span_id)) for link in span.links)
        for event in span.events or ():
            if event.name == VERDICT_EVENT:
                yield from_span(interval, _attributes(event.attributes))
                break
        else:
            yield interval


def _value(metric: Metric, point: schema.DataPoint) -> int | float | Totals | None:
    """Returns a data point's value, or None if it is out of range or has other buckets than ours."""
    if metric.instrument != "histogram":
        number = point.as_double if point.as_int is None else point.as_int
        return number if number is not None and abs(number) <= 2**63 else None
    if point.explicit_bounds != BOUNDS_S or len(point.bucket_counts) != len(BOUNDS_S) + 1:
        return None
    longest_ns = _nanoseconds(BOUNDS_S[-1] if point.max is None else point.max)
    return Totals(point.count, 0, _nanoseconds(point.sum), 0, longest_ns, point.bucket_counts)


def _increase(now: int | float | Totals, before: Any) -> int | float | Totals | None:
    """Returns how much a running total grew, or None if it did not: the point is repeated or out of order."""
    if not isinstance(now, Totals):
        return now - before if now > before else None
    if now.count <= before.count:
        return None
    buckets = list(map(operator.sub, now.buckets, before.buckets))
    if min(buckets) < 0:
        buckets = [max(0, events) for events in buckets]
    return Totals(
        now.count - before.count, 0, max(0, now.busy_ns - before.busy_ns), 0, now.longest_ns, buckets
    )


class RecordingDecoder:
    """Decodes the lines of recordings, in order. It remembers running totals, to turn them into deltas."""

    def __init__(self) -> None:
        #: The file that is being read, for messages.
        self.name = ""
        #: The series that has gone unseen for longest is evicted first.
        self._totals: BoundedDict[Hashable, _LatestTotal] = BoundedDict(SERIES, self._note_eviction)
        #: When the series that was evicted last had its latest point.
        self._forgotten_ns = 0
        self._baseline_ns: int | None = None
        self._warned = False

    def decode(self, line: str) -> list[Record]:
        """Returns the records in one line.

        Raises EOFError for a line that is cut off, and ValueError for any other that is not OTLP.
        """
        records: list[Record] = []
        try:
            request = schema.request(line)
            for workload, scoped in self._own_scopes(request.resource_spans or ()):
                records += _spans(schema.spans(scoped.spans) or (), workload)
            for workload, scoped in self._own_scopes(request.resource_metrics or ()):
                for metric in schema.metrics(scoped.metrics) or ():
                    data = metric.sum or metric.histogram or metric.gauge
                    if data and (declared := METRICS.get(metric.name)):
                        records += self._points(declared, data, workload)
        except (DecodeError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise ValueError(error) from None
        return records

    def _own_scopes(
        self, entries: Iterable[schema.ResourceItems]
    ) -> Iterator[tuple[Workload, schema.ScopeItems]]:
        """Yields each scope that otel-lens wrote, with the workload of its resource."""
        for entry in entries:
            for scoped in entry.scope_spans or entry.scope_metrics or ():
                if not scoped.scope or scoped.scope.name != SCOPE_NAME:
                    continue
                if FORMAT_VERSION in (scope_attributes := _attributes(scoped.scope.attributes)):
                    self._begin(scope_attributes)
                parse = _recent_workload if len(entry.resource) <= _USUAL_RESOURCE_BYTES else _workload
                yield parse(bytes(entry.resource)), scoped

    def _begin(self, scope_attributes: dict[str, Any]) -> None:
        """Handles the first line of a recording or part: checks the format, and forgets earlier totals."""
        if (version := scope_attributes[FORMAT_VERSION]) > FORMAT:
            raise LensError(
                f"{self.name} is in recording format {version}, which is newer than this release",
                "Upgrade otel-lens",
            )
        self._totals.clear()
        self._forgotten_ns, self._baseline_ns = 0, scope_attributes.get(BASELINE_TIME)

    def _points(self, metric: Metric, data: schema.MetricData, workload: Workload) -> Iterator[Point]:
        """Yields a metric's points as deltas, without the baseline that a rotated part repeats."""
        running = metric.instrument in ("counter", "histogram") and data.aggregation_temporality != DELTA
        for encoded in data.data_points or ():
            if (value := _value(metric, encoded)) is not None:
                start_ns, time_ns = encoded.start_time_unix_nano, encoded.time_unix_nano
                point = Point(metric, workload, _attributes(encoded.attributes), start_ns, time_ns, value)
                if (not running or self._make_delta(point)) and time_ns != self._baseline_ns:
                    yield point

    def _make_delta(self, point: Point) -> bool:
        """Turns a point's running total into its increase, in place. Returns False if it is to be skipped.

        It is skipped if it did not grow, or if its series may have been counted before and then evicted.
        """
        key = (
            point.workload.instance_id,
            point.metric.name,
            point.start_ns,
            frozenset(point.attributes.items()),
        )
        total = point.value
        if known := self._totals.pop(key, None):
            point.start_ns, before = known
            if (increase := _increase(total, before)) is None:
                self._totals[key] = max(point.start_ns, point.time_ns), before
                return False
            point.value = increase
            self._totals[key] = point.time_ns, total
            return True
        maybe_counted = point.start_ns < self._forgotten_ns
        if maybe_counted and not self._warned:
            self._warned = True
            log.warning("%s has over %d series at once, so its totals may be too low.", self.name, SERIES)
        self._totals[key] = point.time_ns, total
        return not maybe_counted

    def _note_eviction(self, _key: Hashable, latest: _LatestTotal) -> None:
        self._forgotten_ns = latest[0]
