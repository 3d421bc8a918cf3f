"""How the report and the page show execs and exits."""

from collections import Counter

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import NOTHING, by_cause, count
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.process import EXECS, LIFETIME, OOM_KILLS, OUTCOME, SIGNAL


class ProcessRow(TableRow):
    """One workload's processes, and how they ended."""

    title = "Processes"
    metrics = (EXECS, LIFETIME)
    labels = ("Workload",)
    figures = ("Execs", "Exits", "Non-zero", "By signal", "Mean life")
    order = 1

    def __init__(self) -> None:
        self._execs = self._failed = self._crashed = 0.0
        self._lifetimes = Totals()
        self._signals: Counter[str] = Counter()

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals):
            self._execs += point.value
            return
        self._lifetimes.add(point.value)
        outcome = point.attributes.get(OUTCOME)
        self._failed += point.value.count * (outcome == "failure")
        self._crashed += point.value.count * (outcome == "crash")
        if signal := point.attributes.get(SIGNAL):
            self._signals[str(signal)] += point.value.count

    def weight(self) -> tuple[float, ...]:
        return self._crashed, self._lifetimes.busy_ns // 1000

    def cells(self, _: Translator) -> tuple[str, ...]:
        exits = self._lifetimes.count
        signals = by_cause(self._signals, _)
        mean = seconds(self._lifetimes.busy_ns / exits / 1e9) if exits else NOTHING
        return count(self._execs), count(exits), count(self._failed), signals, mean


VIEW = View(
    tables=(ProcessRow,),
    charts=ChartTitles(order=150, titles={OOM_KILLS: message("Processes killed for lack of memory")}),
    minor_charts=ChartTitles(
        order=100,
        titles={
            EXECS: message("Programs started"),
            LIFETIME: message("Lifetime of processes"),
        },
    ),
)
