"""Lays out the latency histograms, which show how long events took over the whole recording."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_lens.lang import Translator
from otel_lens.model import Totals
from otel_lens.model.text import seconds
from otel_lens.report.html.axes import Tick
from otel_lens.report.html.charts import LATENCY_SERIES, has_data, largest_series
from otel_lens.report.html.labels import chart_order, chart_title, is_minor, series_labels
from otel_lens.report.html.series import SECOND_NS, SeriesStore
from otel_lens.report.tables import OTHERS
from otel_lens.semconv.common import BOUNDS_NS

_BUCKETS_PER_DECADE = 3
#: The least height of a bar, in percent, so that one slow event among a million can be seen.
_LOWEST_BAR = 7


class Bar(NamedTuple):
    """One bucket as it is drawn. Its position and size are percentages."""

    left: float
    width: float
    height: float
    #: Whether it holds any of the slowest 1%.
    tail: bool
    note: str


class Distribution(NamedTuple):
    """One series of a histogram: its label, its count and percentiles in words, and its bars."""

    label: str
    figures: str
    bars: list[Bar]


class Histogram(NamedTuple):
    """The largest series of one metric, drawn above a shared axis."""

    title: str
    subject: str
    distributions: list[Distribution]
    ticks: list[Tick]


def histograms(store: SeriesStore, _: Translator) -> Iterator[Histogram]:
    """Yields a histogram for each latency metric that has events, except those with minor charts."""
    for metric_series in sorted(store.by_metric.values(), key=lambda one: chart_order(one.metric)):
        if metric_series.metric.instrument != "histogram" or is_minor(metric_series.metric):
            continue
        keys, others = largest_series(metric_series, metric_series.series, LATENCY_SERIES)
        subject, labels = series_labels(metric_series, keys, in_full=has_data(others))
        rows = [(label, metric_series.series[key].whole) for label, key in zip(labels, keys, strict=True)]
        if has_data(others):
            rows.append((_(OTHERS), others.whole))
        if filled := [n for _label, totals in rows for n, events in enumerate(totals.buckets) if events]:
            shown = range(max(min(filled) - 2, 0), min(max(filled) + 2, len(BOUNDS_NS)) + 1)
            distributions = [_distribution(label, totals, shown, _) for label, totals in rows]
            yield Histogram(chart_title(metric_series.metric, _), subject, distributions, _ticks(shown))


def _ticks(shown: range) -> list[Tick]:
    """Returns a tick for each power of ten in the buckets shown, or every other one if there are many."""
    every = _BUCKETS_PER_DECADE * (1 if len(shown) <= 15 else 2)
    return [
        Tick(100 * (n + 1 - shown.start) / len(shown), seconds(BOUNDS_NS[n] / SECOND_NS))
        for n in shown[:-1]
        if n % every == 0
    ]


def _distribution(label: str, totals: Totals, shown: range, _: Translator) -> Distribution:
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
    return Distribution(label, figures, bars)
