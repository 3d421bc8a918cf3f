"""The titles and order of the page's charts, and the labels of their series."""

from collections.abc import Sequence

from otel_lens.lang import Translator
from otel_lens.report import catalog
from otel_lens.report.html.series import MetricSeries, SeriesKey
from otel_lens.semconv import Metric
from otel_lens.semconv.common import SCOPE_NAME

SEPARATOR = " · "


def chart_order(metric: Metric) -> tuple[int, str]:
    """Returns a chart's sort key: main charts come first, then untitled ones by name, then minor ones."""
    names = [*catalog.chart_titles(), None, *catalog.minor_chart_titles()]
    return names.index(metric.name if metric.name in names else None), metric.name


def is_minor(metric: Metric) -> bool:
    """Tells whether the page folds the metric's chart away."""
    return metric.name in catalog.minor_chart_titles()


def chart_title(metric: Metric, _: Translator) -> str:
    """Returns the title that the metric's signal declares for it, or else the metric's description."""
    declared = catalog.chart_titles().get(metric.name) or catalog.minor_chart_titles().get(metric.name)
    return _(declared or metric.doc).removesuffix(".")


def series_labels(
    metric_series: MetricSeries, keys: Sequence[SeriesKey], *, in_full: bool
) -> tuple[str, list[str]]:
    """Returns a subtitle of the words that all these series share, and a label of the rest for each.

    With `in_full` the subtitle is empty, and each label keeps all its words.
    """
    words = [_words(metric_series, key) for key in keys]
    common = (
        [word for word in words[0] if all(word in own for own in words)] if words[1:] and not in_full else []
    )
    distinct = [SEPARATOR.join([word for word in own if word not in common] or own[-1:]) for own in words]
    return SEPARATOR.join(common), distinct


def _words(metric_series: MetricSeries, key: SeriesKey) -> list[str]:
    """Returns the words that name a series: its workload, then its attribute values, without repeats."""
    words = [str(key[0])]
    for name, value in zip(metric_series.keys, key[1:], strict=False):
        if name.endswith(".port") and value:
            words[-1] = f"[{words[-1]}]:{value}" if ":" in words[-1] else f"{words[-1]}:{value}"
        elif isinstance(value, int):
            words.append(f"{name.rpartition('.')[2]} {value}")
        elif value and value != catalog.default_values().get(name):
            words.append(str(value))
    if key[0] == SCOPE_NAME and words[1:]:  # Devices are reported under the agent's own name.
        del words[0]
    return list(dict.fromkeys(words))
