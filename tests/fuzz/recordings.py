"""Targets that read a recording through to the terminal report and the page."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import jinja2
from fuzz.draw import Draw
from fuzz.workloads import file_of

from otel_lens.export.encoding import BOUNDS_S
from otel_lens.export.recording import read
from otel_lens.lang import placeholders
from otel_lens.model import LensError, Verdict
from otel_lens.report.html import Page
from otel_lens.semconv import METRICS, common
from otel_lens.semconv.catalog import ATTRIBUTES, SPANS
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.wording import reworded

HOSTILE = "<script>\x1b[2J\u202e[/bold]{0}"
WORDS = ("read", "write", "", "launch", "sync", "cpu", "opened", "closed", "warning", "on", HOSTILE)
DOUBLES = (0.5, 0, -1, 1e-320, 1e19, 1e308, -1e308, "NaN", "Infinity")
NOW = 1_800_000_000 * 10**9


@contextlib.contextmanager
def compiling_once(target):
    """Compiling the page's templates would take most of each input's time."""
    usual, compiled = jinja2.Environment.compile, {}

    def remembered(environment, source, *more):
        return compiled.get(source) or compiled.setdefault(source, usual(environment, source, *more))

    with mock.patch.object(jinja2.Environment, "compile", remembered):
        yield target


def seeds():
    return [(Path(__file__).parents[1] / "export/format_1.jsonl").read_bytes()]


def any_bytes(data, lang="en"):
    page, terminal = Page(lang), io.StringIO()
    with file_of(data) as file:
        try:
            for record in read(Path(file.name)):
                page.add(reworded(record, lang) if isinstance(record, Verdict) else record)
        except LensError as error:
            assert str(error).isprintable()
            return
    page.print(terminal)
    assert terminal.getvalue().replace("\n", "").isprintable()
    html = page.html().encode()
    assert not any(text.encode() in html for text in ("<script>", "\x1b", "\u202e"))


def any_values(data):
    """Well-formed requests with our own names, and values of any type and size."""
    draw, lines = Draw(data), []
    lang = draw.one_of(("en", "ja"))
    while draw:
        kind, make = draw.one_of((("Metrics", _metric), ("Spans", _span), ("Spans", _verdict)))
        scoped = {"scope": {"name": common.SCOPE_NAME}, kind.lower(): [make(draw)]}
        resource = {"attributes": _pairs(draw, ("service.name", "host.name"))}
        lines.append(json.dumps({f"resource{kind}": [{"resource": resource, f"scope{kind}": [scoped]}]}))
    any_bytes("\n".join(lines).encode(), lang)


def _value(draw, key):
    """Mostly of the type that the key is declared with."""
    kinds = ("string", "int", "double", "boolean", "string[]")
    declared = ATTRIBUTES[key].type if key in ATTRIBUTES else "any"
    match declared if declared in kinds and draw.below(4) < 3 else draw.one_of(kinds):
        case "string":
            return {"stringValue": draw.one_of(WORDS) if draw.below(4) < 3 else draw.text()}
        case "int":
            return {"intValue": str(draw.whole(63) * draw.one_of((1, 1, 1, -1)))}
        case "double":
            return {"doubleValue": draw.one_of(DOUBLES)}
        case "boolean":
            return {"boolValue": not draw.below(2)}
    return {"arrayValue": {"values": [{"stringValue": draw.one_of(WORDS)} for _ in range(draw.below(3))]}}


def _pairs(draw, keys):
    return [{"key": key, "value": _value(draw, key)} for key in keys if draw.below(8) < 7]


def _time(draw):
    return NOW + draw.below(64) * 10**8 if draw.below(8) < 7 else draw.whole(63)


def _metric(draw):
    metric = draw.one_of(METRICS.values())
    points = [_point(draw, metric) for _ in range(1 + draw.below(3))]
    kind = metric.instrument if metric.instrument in ("gauge", "histogram") else "sum"
    return {"name": metric.name, kind: {"dataPoints": points, "aggregationTemporality": 1 + draw.below(2)}}


def _point(draw, metric):
    point = {"startTimeUnixNano": _time(draw), "timeUnixNano": _time(draw)}
    point["attributes"] = _pairs(draw, metric.by)
    if metric.instrument != "histogram":
        return point | ({"asDouble": draw.one_of(DOUBLES)} if draw.below(2) else {"asInt": draw.whole(63)})
    buckets = [0] * (len(BOUNDS_S) + 1)
    buckets[draw.below(len(buckets))] = draw.whole(63)
    count = draw.whole(63) if draw.below(4) == 3 else sum(buckets)
    sums = {"count": count, "sum": draw.one_of(DOUBLES[:-2]), "max": draw.one_of(DOUBLES[:-4])}
    return point | sums | {"bucketCounts": buckets, "explicitBounds": BOUNDS_S}


def _span(draw):
    declared = draw.one_of(SPANS.values())
    return {
        "name": declared.name,
        "traceId": f"{draw.below(2):032x}",
        "spanId": f"{draw.below(4):016x}",
        "parentSpanId": draw.one_of((None, *(f"{number:016x}" for number in range(4)))),
        "startTimeUnixNano": _time(draw),
        "endTimeUnixNano": _time(draw),
        "attributes": _pairs(draw, dict.fromkeys((*declared.attributes, common.PID, common.EXECUTABLE))),
    }


def _verdict(draw):
    rule = draw.one_of(RULES.values())
    case = draw.one_of(rule.wording)
    fixed = {
        common.VERDICT_KIND: rule.kind,
        common.VERDICT_CASE: case,
        common.VERDICT_LEVEL: draw.one_of(("ok", "caution", "warning")),
        common.VERDICT_SUMMARY: HOSTILE,
    }
    prefix = common.VERDICT_EVIDENCE.removesuffix("*")
    evidence = [prefix + name for name in placeholders(" ".join(rule.wording[case]))]
    optional = [common.VERDICT_CAUSED_BY, common.INCIDENT_ID, common.INCIDENT_STATE, common.VERDICT_CULPRIT]
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in fixed.items()]
    event = {"name": common.VERDICT_EVENT, "attributes": attributes + _pairs(draw, optional + evidence)}
    return _span(draw) | {"events": [event]}
