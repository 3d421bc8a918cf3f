"""How the report, the page and `top` show CPU time and waits for a CPU."""

from collections import defaultdict

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import duration, percentage, percentile
from otel_lens.report.tables import TableRow
from otel_lens.report.top.columns import Column
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.common import CPU_MODE
from otel_lens.semconv.cpu import HOLDER, THROTTLED_TIME, TIME, WAIT_DURATION


class CpuRow(TableRow):
    """One workload's time on a CPU, and waiting for one."""

    title = "CPU"
    metrics = (TIME, WAIT_DURATION, THROTTLED_TIME)
    labels = ("Workload",)
    figures = ("User", "System", "Waited", "Wait p99", "Throttled")

    def __init__(self) -> None:
        self._waits = Totals()
        self._seconds: defaultdict[object, float] = defaultdict(float)

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._waits.add(point.value)
        else:
            self._seconds[point.attributes.get(CPU_MODE, "throttled")] += point.value

    def weight(self) -> tuple[float, ...]:
        return (round(self._seconds["user"] + self._seconds["system"] + self._waits.busy_ns / 1e9, 6),)

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (
            duration(self._seconds["user"]),
            duration(self._seconds["system"]),
            duration(self._waits.busy_ns / 1e9),
            percentile(self._waits, 99),
            duration(self._seconds["throttled"]),
        )


VIEW = View(
    tables=(CpuRow,),
    charts=ChartTitles(
        order=60,
        titles={
            TIME: message("CPU in use"),
            WAIT_DURATION: message("Waiting for a CPU"),
            THROTTLED_TIME: message("Held back by a CPU quota"),
        },
    ),
    span_colours={"cpu": "runqueue"},
    # Every process on the host may hold a CPU for a moment.
    noisy_span_attributes=(HOLDER,),
    workload_columns=(
        Column(message("CPU"), TIME, "rate", percentage, sparkline_scale=1, order=10),
        Column(message("CPU wait"), WAIT_DURATION, "busy", percentage, order=20),
    ),
)
