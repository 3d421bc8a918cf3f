"""Gathers records, in bounded memory, and writes them as a page."""

import base64
import hashlib
import time
from pathlib import Path

from otel_lens import __version__
from otel_lens.lang import ENGLISH, translator
from otel_lens.model import Interval, Verdict
from otel_lens.model.records import Point, Record
from otel_lens.model.text import printable, seconds
from otel_lens.report import Report, phrases
from otel_lens.report.extent import MOST_HOSTS
from otel_lens.report.html import names
from otel_lens.report.html.budgets import PARTS, Budgets
from otel_lens.report.html.charts import Charts
from otel_lens.report.html.histograms import histograms
from otel_lens.report.html.timeline import SECOND_NS, Timeline
from otel_lens.report.html.traces import Traces
from otel_lens.report.html.waterfall import waterfall
from otel_lens.semconv import agent
from otel_lens.semconv.time_budget import TIME_BUDGET
from otel_lens.semconv.timeline import SPAN_TIME

SHOWN_FINDINGS = 200
SHOWN_ROWS = 25

_TEMPLATES = Path(__file__).with_name("templates")
_OWN_METRICS = {metric.name for metric in agent.OWN_METRICS}
_MOST_BLIND_SPOTS = 32


class Page(Report):
    """A report that can also be written as a page."""

    def __init__(self, lang: str = ENGLISH) -> None:
        super().__init__(lang)
        self._ = translator(lang)
        self._timeline, self._budgets, self._traces = Timeline(), Budgets(), Traces()
        #: Each probe that was off or limited: its name, state and reason.
        self._blind_spots: set[tuple[str, str, str]] = set()

    def add(self, record: Record) -> None:
        super().add(record)
        if isinstance(record, Interval):
            self._traces.add(record)
        elif isinstance(record, Verdict):
            if record.kind == TIME_BUDGET:
                self._traces.judge(record)
        else:
            self._add_point(record)

    def _add_point(self, point: Point) -> None:
        if point.metric.name not in _OWN_METRICS:
            self._timeline.add(point)
            if point.metric is SPAN_TIME:
                self._budgets.add(point)
        elif point.metric is agent.PROBE_STATUS and len(self._blind_spots) < _MOST_BLIND_SPOTS:
            probe, state, reason = (str(point.attributes.get(key, "")) for key in agent.PROBE_STATUS.by)
            if state != "on":
                self._blind_spots.add((probe, state, reason))

    def html(self) -> str:
        import jinja2  # only now, so that it is not in memory while a command is watched

        _, timeline = self._, self._timeline
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_TEMPLATES),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_shown,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        style = (_TEMPLATES / "page.css").read_text("utf-8")
        environment.globals.update(_=_, phrases=phrases, extent=self.extent, parts=PARTS, lasting=seconds)
        findings, charts = self.findings.in_order(), Charts(timeline, _)
        drawn = list(charts)
        hosts = sorted(self.extent.hosts)
        return environment.get_template("page.html").render(
            version=__version__,
            style=style,
            style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
            hosts=", ".join(hosts[:MOST_HOSTS] + ["…"] * (len(hosts) > MOST_HOSTS)),
            period=self._period(),
            headline=phrases.headline(findings, self.findings.passed_over, self.saw_activity, _),
            findings=findings[:SHOWN_FINDINGS],
            more_findings=len(findings[SHOWN_FINDINGS:]) + self.findings.passed_over.total(),
            blind_spots=sorted(self._blind_spots),
            clock=charts.clock,
            slot_s=timeline.slot_ns / SECOND_NS,
            charts=[chart for chart in drawn if not names.is_minor(chart.metric)],
            minor_charts=[chart for chart in drawn if names.is_minor(chart.metric)],
            histograms=list(histograms(timeline, _)),
            budgets=self._budgets.largest(),
            waterfalls=[waterfall(trace) for trace in self._traces.slowest()],
            tables=[(table.kind, *top) for table in self.tables if (top := table.top(SHOWN_ROWS, _))[0]],
        )

    def _period(self) -> str:
        if not self._timeline.tracks:
            return ""
        first, last = (
            time.localtime(ns // SECOND_NS) for ns in (self._timeline.first_ns, self._timeline.last_ns)
        )
        day = "" if first[:3] == last[:3] else "%Y-%m-%d "
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', first)} – {time.strftime(f'{day}%H:%M:%S %Z', last)}"


def _shown(value: object) -> object:
    """Escaping leaves control characters, and those that turn text around. Markup is a subclass."""
    return printable(value) if type(value) is str else f"{value:.2f}" if isinstance(value, float) else value
