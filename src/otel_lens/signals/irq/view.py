"""How the report and the page show time in interrupt handlers."""

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import count
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.irq import CALLS, KIND, TIME, VECTOR


class InterruptRow(TableRow):
    """The host's time on one interrupt vector."""

    title = "Interrupts on this host"
    metrics = (TIME, CALLS)
    labels = ("Kind", "Vector")
    figures = ("Calls", "Time")

    def __init__(self) -> None:
        self._sums = {TIME.name: 0.0, CALLS.name: 0.0}

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return str(point.attributes.get(KIND, "")), str(point.attributes.get(VECTOR, ""))

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals):
            self._sums[point.metric.name] += point.value

    def weight(self) -> tuple[float, ...]:
        return (round(self._sums[TIME.name], 6),)

    def cells(self, _: Translator) -> tuple[str, ...]:
        return count(self._sums[CALLS.name]), seconds(self._sums[TIME.name])


VIEW = View(
    tables=(InterruptRow,),
    charts=ChartTitles(order=140, titles={TIME: message("Time in interrupts")}),
    minor_charts=ChartTitles(order=90, titles={CALLS: message("Interrupts handled")}),
)
