"""How long events took over the whole recording: a few series of each histogram, on one axis."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_lens.lang import Translator
from otel_lens.model import Totals
from otel_lens.model.text import seconds
from otel_lens.report.html import names
from otel_lens.report.html.axes import Tick
from otel_lens.report.html.charts import LATENCY_SERIES, heaviest, is_used
from otel_lens.report.html.timeline import SECOND_NS, Timeline
from otel_lens.semconv.common import BOUNDS_NS

_BUCKETS_A_DECADE = 3
#: So that one slow event among a million can be seen.
_LOWEST_BAR = 7


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    #: Whether it holds any of the slowest 1%.
    tail: bool
    note: str


class Spread(NamedTuple):
    label: str
    figures: str
    bars: list[Bar]


class Histogram(NamedTuple):
    title: str
    subject: str
    spreads: list[Spread]
    ticks: list[Tick]


def histograms(timeline: Timeline, _: Translator) -> Iterator[Histogram]:
    for track in sorted(timeline.tracks.values(), key=lambda track: names.place(track.metric)):
        if track.metric.instrument != "histogram" or names.is_minor(track.metric):
            continue
        keys, others = heaviest(track, track.series, LATENCY_SERIES)
        subject, labels = names.labels(track, keys, whole=is_used(others))
        rows = [(label, track.series[key].whole) for label, key in zip(labels, keys, strict=True)]
        if is_used(others):
            rows.append((_(names.OTHERS), others.whole))
        if filled := [n for _label, totals in rows for n, events in enumerate(totals.buckets) if events]:
            shown = range(max(min(filled) - 2, 0), min(max(filled) + 2, len(BOUNDS_NS)) + 1)
            spreads = [_spread(label, totals, shown, _) for label, totals in rows]
            yield Histogram(names.title(track.metric, _), subject, spreads, _ticks(shown))


def _ticks(shown: range) -> list[Tick]:
    every = _BUCKETS_A_DECADE * (1 if len(shown) <= 15 else 2)
    return [
        Tick(100 * (n + 1 - shown.start) / len(shown), seconds(BOUNDS_NS[n] / SECOND_NS))
        for n in shown[:-1]
        if n % every == 0
    ]


def _spread(label: str, totals: Totals, shown: range, _: Translator) -> Spread:
    edges = [edge / SECOND_NS for edge in (0, *BOUNDS_NS, max(totals.longest_ns, BOUNDS_NS[-1]))]
    p50, p99 = (totals.percentile(percent) / SECOND_NS for percent in (50, 99))
    width, bars = 100 / len(shown), []
    for n in shown:
        if events := totals.buckets[n]:
            note = _(
                "{count:,} took {low:time} to {high:time}", count=events, low=edges[n], high=edges[n + 1]
            )
            height = max(100 * events / max(totals.buckets), _LOWEST_BAR)
            bars.append(
                Bar((n - shown.start + 0.06) * width, 0.88 * width, height, edges[n + 1] >= p99, note)
            )
    figures = _("{count:,} in all, median {p50:time}, p99 {p99:time}", count=totals.count, p50=p50, p99=p99)
    return Spread(label, figures, bars)
