"""How the report and the page show memory stalls."""

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import count, duration
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.memory import MAJOR_FAULT_TIME, MAJOR_FAULTS, RECLAIM_DURATION


class StallRow(TableRow):
    """One workload's time in reclaim and in major page faults."""

    title = "Memory stalls"
    metrics = (RECLAIM_DURATION, MAJOR_FAULTS, MAJOR_FAULT_TIME)
    labels = ("Workload",)
    figures = ("In reclaim", "Major faults", "In faults")

    def __init__(self) -> None:
        self._reclaim_s = self._faults = self._fault_s = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._reclaim_s += point.value.busy_ns / 1e9
        elif point.metric == MAJOR_FAULTS:
            self._faults += point.value
        else:
            self._fault_s += point.value

    def weight(self) -> tuple[float, ...]:
        return round(self._reclaim_s + self._fault_s, 6), self._faults

    def cells(self, _: Translator) -> tuple[str, ...]:
        return duration(self._reclaim_s), count(self._faults), duration(self._fault_s)


VIEW = View(
    tables=(StallRow,),
    charts=ChartTitles(order=120, titles={RECLAIM_DURATION: message("Waiting for free memory")}),
    minor_charts=ChartTitles(
        order=80,
        titles={
            MAJOR_FAULTS: message("Pages read back from disk"),
            MAJOR_FAULT_TIME: message("Waiting for pages from disk"),
        },
    ),
    span_colours={"memory": "memory"},
)
