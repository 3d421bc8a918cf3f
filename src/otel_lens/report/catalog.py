"""Every signal's `VIEW`, merged into the lookups that the report, the page and `top` need.

The views are imported on first use, because they import this package themselves.
"""

import functools
from collections.abc import Callable, Iterable, Mapping

from otel_lens import signals
from otel_lens.lang import message
from otel_lens.model import Attributes
from otel_lens.report import agent_view
from otel_lens.report.tables import TableRow
from otel_lens.report.top.columns import Panel
from otel_lens.report.view import ChartTitles, SpanEvidence, View


@functools.cache
def views() -> tuple[View, ...]:
    """Returns the view of the agent's own metrics, then each signal's."""
    return tuple(module.VIEW for module in (agent_view, *signals.modules("view.py")))


def row_types() -> list[type[TableRow]]:
    """Returns the row class of every table, in the order in which the tables are shown."""
    declared = (row_type for view in views() for row_type in view.tables)
    return sorted(declared, key=lambda row_type: (row_type.order, row_type.title))


@functools.cache
def chart_titles() -> Mapping[str, str]:
    """Returns the English titles of the main charts by metric name, in the order of the charts."""
    return _merge_titles(view.charts for view in views())


@functools.cache
def minor_chart_titles() -> Mapping[str, str]:
    """Returns the English titles of the folded charts by metric name, in the order of the charts."""
    return _merge_titles(view.minor_charts for view in views())


def _merge_titles(groups: Iterable[ChartTitles | None]) -> dict[str, str]:
    ordered = sorted(filter(None, groups), key=lambda group: group.order)
    return {metric.name: title for group in ordered for metric, title in group.titles.items()}


@functools.cache
def redundant_attributes() -> frozenset[str]:
    """Returns the metric attributes that charts ignore."""
    return frozenset(key for view in views() for key in view.redundant_attributes)


@functools.cache
def default_values() -> Mapping[str, str]:
    """Returns, by attribute, the value that series labels leave out."""
    return {key: value for view in views() for key, value in view.default_values.items()}


@functools.cache
def span_colours() -> Mapping[str, str]:
    """Returns the budget part that colours a span, by the span's name or first word."""
    return {name: part for view in views() for name, part in view.span_colours.items()}


@functools.cache
def noisy_span_attributes() -> frozenset[str]:
    """Returns the span attributes that waterfalls ignore."""
    return frozenset(key for view in views() for key in view.noisy_span_attributes)


@functools.cache
def span_details() -> Mapping[str, Callable[[Attributes], str]]:
    """Returns, by a span's name, the function that gives the details of its row in a waterfall."""
    return {name: describe for view in views() for name, describe in view.span_details.items()}


@functools.cache
def span_verdicts() -> Mapping[str, SpanEvidence]:
    """Returns the kinds of verdict that judge one span, each with the keys of its evidence."""
    return {kind: keys for view in views() for kind, keys in view.span_verdicts.items()}


@functools.cache
def workloads_panel() -> Panel:
    """Returns the first panel of `top`, which has a row for each workload and columns from many signals."""
    columns = (column for view in views() for column in view.workload_columns)
    return Panel(
        title=message("Workloads"),
        order=0,
        row_name=lambda point: point.workload.name,
        columns=tuple(sorted(columns, key=lambda column: column.order)),
    )


def panels() -> list[Panel]:
    """Returns every panel of `top`, from the top of the screen down."""
    declared = (panel for view in views() for panel in view.panels)
    return sorted((workloads_panel(), *declared), key=lambda panel: panel.order)
