"""How the signals' views are found and merged."""

import subprocess
import sys
from collections import Counter

import pytest
from export.samples import NOW, OWNER, SECOND

from otel_lens import signals
from otel_lens.lang import translator
from otel_lens.model.records import Point
from otel_lens.report import catalog
from otel_lens.report.parts import PARTS
from otel_lens.report.tables import TableRow
from otel_lens.report.top.board import Board
from otel_lens.report.top.columns import Column, Panel
from otel_lens.report.top.layout import Layout, Watching
from otel_lens.semconv import SPANS, Metric


def test_a_view_can_be_imported_first_and_brings_in_nothing_that_needs_a_kernel():
    code = """
import importlib, sys
for name in sys.argv[1:]:
    for loaded in [module for module in sys.modules if module.startswith("otel_lens")]:
        del sys.modules[loaded]
    importlib.import_module(f"otel_lens.signals.{name}.view")
    unwanted = {"otel_lens.loader", "otel_lens.sensor", "otel_lens.timeline", "rich", "jinja2"}
    assert not unwanted & sys.modules.keys(), name
"""
    names = [file.parent.name for file in signals.files("view.py")]
    subprocess.run([sys.executable, "-c", code, *names], check=True)


def test_every_table_is_listed_in_one_view():
    listed = catalog.row_types()
    assert Counter(listed) == Counter(TableRow.__subclasses__())


def test_no_metric_has_two_titles():
    groups = [group for view in catalog.views() for group in (view.charts, view.minor_charts) if group]
    titled = Counter(metric.name for group in groups for metric in group.titles)
    assert [name for name, times in titled.items() if times > 1] == []


@pytest.mark.parametrize(("name", "part"), catalog.span_colours().items())
def test_a_span_colour_names_a_declared_span_and_a_part_of_the_budget(name, part):
    assert any(name in (span, span.partition(" ")[0]) for span in SPANS)
    assert part in PARTS


def test_a_panel_needs_no_sparkline(monkeypatch):
    metric = Metric("lens.new.level", "gauge", "1", "A new level.")
    column = Column("Level", metric, "level", "{:.0f}".format)
    panel = Panel(title="New", order=1, row_name=lambda point: "thing", columns=(column,))
    monkeypatch.setattr(catalog, "panels", lambda: [panel])
    board = Board()
    board.add(Point(metric, OWNER.workload, {}, NOW - SECOND, NOW, 23), 1)
    frame = Layout(board, Watching("node", [], {}), translator("en")).frame(1, [], 80, 24, False)
    assert ["thing", "23"] in ["".join(segment.text for segment in line).split() for line in frame.body]
