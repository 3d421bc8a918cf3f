"""The kinds of name that otel-lens declares, and the catalogue that declaring one enters it in."""

from dataclasses import dataclass
from typing import Literal

Instrument = Literal["counter", "histogram", "gauge", "updowncounter"]
Measure = Literal["count", "size", "busy_time", "queue_time", "duration"]


@dataclass(frozen=True)
class Attribute:
    key: str
    type: str
    doc: str


@dataclass(frozen=True)
class Span:
    name: str
    doc: str
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class Metric:
    """A metric. With `event`, it is `measure` summed over that event's tallies; without, it is given
    as readings. A tally that lacks one of `requires` is left out."""

    name: str
    instrument: Instrument
    unit: str
    doc: str
    by: tuple[str, ...] = ()
    event: str | None = None
    measure: Measure = "count"
    requires: tuple[str, ...] = ()


@dataclass(frozen=True)
class VerdictKind:
    name: str
    doc: str


ATTRIBUTES: dict[str, Attribute] = {}
SPANS: dict[str, Span] = {}
METRICS: dict[str, Metric] = {}
VERDICT_KINDS: dict[str, VerdictKind] = {}


def attribute(key: str, type: str, doc: str) -> str:
    ATTRIBUTES[key] = Attribute(key, type, doc)
    return key


def span(name: str, doc: str, *attributes: str) -> str:
    SPANS[name] = Span(name, doc, attributes)
    return name


def metric(declared: Metric) -> Metric:
    METRICS[declared.name] = declared
    return declared


def verdict_kind(name: str, doc: str) -> str:
    VERDICT_KINDS[name] = VerdictKind(name, doc)
    return name
