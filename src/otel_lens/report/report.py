"""Gathers records, in bounded memory, and prints them."""

from collections import defaultdict
from typing import TextIO

from otel_lens.lang import ENGLISH, translator
from otel_lens.model import Interval, Verdict
from otel_lens.model.records import Record
from otel_lens.report import tables
from otel_lens.report.extent import Extent
from otel_lens.report.findings import Findings
from otel_lens.semconv.agent import OWN_METRICS
from otel_lens.semconv.common import INCIDENTS_OPEN, RUN_SPAN

_RUN = RUN_SPAN.partition("<")[0]
_NO_ACTIVITY = (*OWN_METRICS, INCIDENTS_OPEN)


class Report:
    def __init__(self, lang: str = ENGLISH) -> None:
        """Verdicts are shown as they were worded; `lang` is for the rest."""
        self._lang = lang
        self.findings, self.extent = Findings(), Extent()
        self.tables = tables.discover()
        self._fed_by: defaultdict[str, list[tables.Table]] = defaultdict(list)
        for table in self.tables:
            for metric in table.kind.metrics:
                self._fed_by[metric.name].append(table)
        self.saw_activity = False

    def add(self, record: Record) -> None:
        if isinstance(record, Interval):
            self.saw_activity = self.saw_activity or not record.name.startswith(_RUN)
        elif isinstance(record, Verdict):
            self.findings.add(record)
            self.extent.add(record.owner.workload, record.time_ns)
        else:
            self.extent.add(record.workload, record.time_ns)
            self.saw_activity = self.saw_activity or record.metric not in _NO_ACTIVITY
            for table in self._fed_by.get(record.metric.name, ()):
                table.add(record)

    def print(self, file: TextIO) -> None:
        from otel_lens.report import terminal  # rich is slow to import, and `agent` never needs it.

        terminal.show(
            file, self.findings, self.extent, self.tables, self.saw_activity, translator(self._lang)
        )
