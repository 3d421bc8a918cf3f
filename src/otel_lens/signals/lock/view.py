"""How the report and the page show waits for locks."""

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import count, percentile
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.lock import KIND, WAIT_DURATION


class LockRow(TableRow):
    """One workload's waits for one kind of lock."""

    title = "Lock waits"
    metrics = (WAIT_DURATION,)
    labels = ("Workload", "Lock")
    figures = ("Waits", "Time", "p99")

    def __init__(self) -> None:
        self._waits = Totals()

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(KIND, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._waits.add(point.value)

    def weight(self) -> tuple[float, ...]:
        return (self._waits.busy_ns // 1000,)

    def cells(self, _: Translator) -> tuple[str, ...]:
        return count(self._waits.count), seconds(self._waits.busy_ns / 1e9), percentile(self._waits, 99)


VIEW = View(
    tables=(LockRow,),
    charts=ChartTitles(order=130, titles={WAIT_DURATION: message("Waiting for a lock")}),
    span_colours={"lock": "lock"},
)
