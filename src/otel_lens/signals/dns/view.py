"""How the report and the page show name lookups."""

from collections import Counter

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import by_cause, count, percentile
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.semconv.dns import LOOKUP_DURATION, NAME


class LookupRow(TableRow):
    """One workload's lookups of one name."""

    title = "Name lookups"
    metrics = (LOOKUP_DURATION,)
    labels = ("Workload", "Name")
    figures = ("Lookups", "Failed", "p99")

    def __init__(self) -> None:
        self._lookups = Totals()
        self._errors: Counter[str] = Counter()

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(NAME, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._lookups.add(point.value)
            if error := point.attributes.get(ERROR_TYPE):
                self._errors[str(error)] += point.value.count

    def weight(self) -> tuple[float, ...]:
        return self._errors.total(), self._lookups.busy_ns // 1000

    def cells(self, _: Translator) -> tuple[str, ...]:
        failed = by_cause(self._errors, _)
        return count(self._lookups.count), failed, percentile(self._lookups, 99)


VIEW = View(
    tables=(LookupRow,),
    charts=ChartTitles(order=110, titles={LOOKUP_DURATION: message("Time to look up a name")}),
    span_colours={"dns": "network"},
)
