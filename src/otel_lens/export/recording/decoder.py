"""OTLP JSON requests as records. What other instrumentation wrote is passed over."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

from otel_lens.export.encoding import BOUNDS_S, DELTA
from otel_lens.export.verdict_span import from_span
from otel_lens.model import Interval, LensError, Owner, SpanRef, Totals, Workload
from otel_lens.model.records import Point, Record
from otel_lens.semconv import METRICS, Metric
from otel_lens.semconv.common import EXECUTABLE, PID, SCOPE_NAME, VERDICT_EVENT
from otel_lens.semconv.recording import BASELINE_TIME, FORMAT, FORMAT_VERSION
from otel_lens.semconv.resource import SERVICE_INSTANCE_ID, SERVICE_NAME

log = logging.getLogger(__name__)

#: Running totals remembered at once: more than one agent ever has.
SERIES = 40_000

_Json = dict[str, Any]


def _attributes(holder: _Json) -> _Json:
    found: _Json = {}
    for pair in holder.get("attributes") or ():
        value = pair.get("value") or {}
        if "stringValue" in value:
            found[pair["key"]] = str(value["stringValue"])
        elif "intValue" in value:
            found[pair["key"]] = int(value["intValue"])
        elif "doubleValue" in value:
            found[pair["key"]] = float(value["doubleValue"])
        elif "boolValue" in value:
            found[pair["key"]] = bool(value["boolValue"])
        elif "arrayValue" in value:
            items = value["arrayValue"].get("values") or ()
            found[pair["key"]] = tuple(str(item.get("stringValue", "")) for item in items)
    return found


def _whole(value: Any) -> int:
    if not 0 <= (number := int(value)) < 2**64:
        raise ValueError(value)
    return number


def _nanoseconds(seconds: Any) -> int:
    return max(0, min(round(float(seconds) * 1e9), 2**96))


def _spans(spans: list[_Json], workload: Workload) -> Iterator[Record]:
    owners: dict[tuple[int | None, str | None], Owner] = {}
    unhex = bytes.fromhex
    for span in spans:
        attributes = _attributes(span)
        process = attributes.pop(PID, None), attributes.pop(EXECUTABLE, None)
        owner = owners.get(process) or owners.setdefault(process, Owner(workload, *process))
        trace_id, parent_id = unhex(span["traceId"]), span.get("parentSpanId")
        interval = Interval(
            str(span["name"]),
            owner,
            _whole(span["startTimeUnixNano"]),
            _whole(span["endTimeUnixNano"]),
            attributes,
            SpanRef(trace_id, unhex(parent_id)) if parent_id else None,
            span_id=unhex(span["spanId"]),
            own_trace_id=trace_id,
        )
        if links := span.get("links"):
            interval.links = tuple(SpanRef(unhex(link["traceId"]), unhex(link["spanId"])) for link in links)
        for event in span.get("events") or ():
            if event.get("name") == VERDICT_EVENT:
                yield from_span(interval, _attributes(event))
                break
        else:
            yield interval


def _value(metric: Metric, point: _Json) -> int | float | Totals | None:
    if metric.instrument != "histogram":
        number = int(point["asInt"]) if "asInt" in point else float(point.get("asDouble", "NaN"))
        return number if abs(number) <= 2**63 else None
    buckets = list(map(int, point.get("bucketCounts") or ()))
    if point.get("explicitBounds") != BOUNDS_S or len(buckets) != len(BOUNDS_S) + 1:
        return None
    if min(buckets) < 0 or max(buckets) >= 2**64:
        raise ValueError(buckets)
    return Totals(
        count=_whole(point.get("count", 0)),
        busy_ns=_nanoseconds(point.get("sum", 0)),
        longest_ns=_nanoseconds(point.get("max", BOUNDS_S[-1])),
        buckets=buckets,
    )


def _gain(now: int | float | Totals, before: Any) -> int | float | Totals | None:
    """None if there is none, as when a point is repeated or out of order."""
    if not isinstance(now, Totals):
        return now - before if now > before else None
    if now.count <= before.count:
        return None
    buckets = [max(0, mine - theirs) for mine, theirs in zip(now.buckets, before.buckets, strict=True)]
    return Totals(
        now.count - before.count, 0, max(0, now.busy_ns - before.busy_ns), 0, now.longest_ns, buckets
    )


class Decoder:
    def __init__(self) -> None:
        #: The file that is being read, for messages.
        self.name = ""
        #: Each series' latest time and running total, the longest unseen first.
        self._totals: OrderedDict[Hashable, tuple[int, int | float | Totals]] = OrderedDict()
        self._forgotten_ns = 0
        self._baseline_ns: int | None = None
        self._warned = False

    def decode(self, request: _Json) -> list[Record]:
        """Raises the usual errors of a wrong type or a missing key for what is not OTLP."""
        if request.keys() and not request.keys() & {
            "resourceSpans",
            "resourceMetrics",
            "resourceLogs",
            "resourceProfiles",
        }:
            raise ValueError("no signal")
        records: list[Record] = []
        for workload, scoped in self._ours(request, "Spans"):
            records += _spans(scoped.get("spans") or [], workload)
        for workload, scoped in self._ours(request, "Metrics"):
            for metric in scoped.get("metrics") or ():
                if declared := METRICS.get(metric["name"]):
                    data = metric.get("sum") or metric.get("histogram") or metric.get("gauge") or {}
                    records += self._points(declared, data, workload)
        return records

    def _ours(self, request: _Json, signal: str) -> Iterator[tuple[Workload, _Json]]:
        for entry in request.get(f"resource{signal}") or ():
            for scoped in entry.get(f"scope{signal}") or ():
                scope = scoped.get("scope") or {}
                if scope.get("name") != SCOPE_NAME:
                    continue
                if FORMAT_VERSION in (facts := _attributes(scope)):
                    self._begin(facts)
                resource = {
                    key: str(value) for key, value in _attributes(entry.get("resource") or {}).items()
                }
                name = resource.get(SERVICE_NAME, "unknown")
                yield Workload(resource.get(SERVICE_INSTANCE_ID, name), name, resource), scoped

    def _begin(self, facts: _Json) -> None:
        """A recording, or a part of one, owes nothing to what was read before it."""
        if (version := facts[FORMAT_VERSION]) > FORMAT:
            raise LensError(
                f"{self.name} is in recording format {version}, which is newer than this release",
                "Upgrade otel-lens",
            )
        self._totals.clear()
        self._forgotten_ns, self._baseline_ns = 0, facts.get(BASELINE_TIME)

    def _points(self, metric: Metric, data: _Json, workload: Workload) -> Iterator[Point]:
        running = (
            metric.instrument in ("counter", "histogram") and data.get("aggregationTemporality") != DELTA
        )
        for encoded in data.get("dataPoints") or ():
            if (value := _value(metric, encoded)) is not None:
                start_ns, time_ns = (
                    _whole(encoded.get("startTimeUnixNano", 0)),
                    _whole(encoded["timeUnixNano"]),
                )
                point = Point(metric, workload, _attributes(encoded), start_ns, time_ns, value)
                if (not running or self._make_delta(point)) and time_ns != self._baseline_ns:
                    yield point

    def _make_delta(self, point: Point) -> bool:
        """Turns a running total into what it gained. False if it gained nothing."""
        key = (
            point.workload.instance_id,
            point.metric.name,
            point.start_ns,
            frozenset(point.attributes.items()),
        )
        total = point.value
        if key in self._totals:
            self._totals.move_to_end(key)
            point.start_ns, before = self._totals[key]
            if (gain := _gain(total, before)) is None:
                self._totals[key] = max(point.start_ns, point.time_ns), before
                return False
            point.value = gain
            self._totals[key] = point.time_ns, total
            return True
        maybe_counted = point.start_ns < self._forgotten_ns
        if maybe_counted and not self._warned:
            self._warned = True
            log.warning("%s has over %d series at once, so its totals may be too low.", self.name, SERIES)
        self._totals[key] = point.time_ns, total
        if len(self._totals) > SERIES:
            self._forgotten_ns = self._totals.popitem(last=False)[1][0]
        return not maybe_counted
