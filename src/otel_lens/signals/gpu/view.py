"""How the report, the page and `top` show GPUs."""

from collections import defaultdict
from collections.abc import Callable

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import size
from otel_lens.report.cells import NOTHING, percentage
from otel_lens.report.tables import TableRow
from otel_lens.report.top.columns import Column, Panel, having
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv import Metric, gpu


class GpuRow(TableRow):
    """One GPU's load, memory, temperature and power. Its video encoder and decoder are left out."""

    title = "GPUs"
    metrics = (gpu.UTILIZATION, gpu.MEMORY_USAGE, gpu.MEMORY_LIMIT, gpu.TEMPERATURE, gpu.POWER)
    labels = ("GPU", "Model")
    figures = ("Mean busy", "Peak memory", "Of", "Hottest", "Mean power")
    order = -1

    def __init__(self) -> None:
        self._sums: defaultdict[Metric, float] = defaultdict(float)
        self._counts: defaultdict[Metric, int] = defaultdict(int)
        self._peaks: dict[Metric, float] = {}

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return str(point.attributes.get(gpu.NAME, "")), str(point.attributes.get(gpu.MODEL, ""))

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals) and point.attributes.get(gpu.TASK, "general") == "general":
            self._sums[point.metric] += point.value
            self._counts[point.metric] += 1
            self._peaks[point.metric] = max(point.value, self._peaks.get(point.metric, 0))

    def weight(self) -> tuple[float, ...]:
        return self._sums[gpu.UTILIZATION], self._peaks.get(gpu.MEMORY_USAGE, 0)

    def cells(self, _: Translator) -> tuple[str, ...]:
        means = {metric: self._sums[metric] / count for metric, count in self._counts.items()}

        def cell(values: dict[Metric, float], metric: Metric, write: Callable[[float], str]) -> str:
            return write(values[metric]) if metric in values else NOTHING

        return (
            cell(means, gpu.UTILIZATION, "{:.0%}".format),
            cell(self._peaks, gpu.MEMORY_USAGE, size),
            cell(self._peaks, gpu.MEMORY_LIMIT, size),
            cell(self._peaks, gpu.TEMPERATURE, "{:.0f} C".format),
            cell(means, gpu.POWER, "{:.0f} W".format),
        )


VIEW = View(
    tables=(GpuRow,),
    charts=ChartTitles(
        order=10,
        titles={
            gpu.UTILIZATION: message("GPU busy"),
            gpu.MEMORY_USAGE: message("GPU memory in use"),
        },
    ),
    minor_charts=ChartTitles(
        order=10,
        titles={
            gpu.WORKLOAD_UTILIZATION: message("GPU busy, by workload"),
            gpu.WORKLOAD_MEMORY: message("GPU memory, by workload"),
            gpu.MEMORY_UTILIZATION: message("Share of GPU memory in use"),
            gpu.MEMORY_LIMIT: message("Size of GPU memory"),
            gpu.TEMPERATURE: message("GPU temperature"),
            gpu.POWER: message("GPU power"),
            gpu.POWER_LIMIT: message("GPU power cap"),
            gpu.ENERGY: message("GPU energy"),
            gpu.CLOCK: message("GPU clocks"),
            gpu.THROTTLED: message("GPU clocks held down"),
            gpu.ERRORS: message("GPU memory errors"),
            gpu.STATUS: message("GPU state"),
        },
    ),
    # The GPU's name is enough to tell its series from others.
    redundant_attributes=(gpu.ID, gpu.MODEL, gpu.VENDOR, gpu.DRIVER, gpu.TYPE),
    default_values={gpu.TASK: "general"},
    panels=(
        Panel(
            title=message("GPUs"),
            order=10,
            row_name=lambda point: str(point.attributes.get(gpu.NAME, "")),
            columns=(
                Column(
                    message("Busy"),
                    gpu.UTILIZATION,
                    "level",
                    percentage,
                    accepts=having(gpu.TASK, "general"),
                    sparkline_scale=1,
                ),
                Column(message("Memory used"), gpu.MEMORY_USAGE, "level", size),
                Column(message("Of"), gpu.MEMORY_LIMIT, "level", size),
                Column(message("Heat"), gpu.TEMPERATURE, "level", "{:.0f} C".format),
                Column(message("Power"), gpu.POWER, "level", "{:.0f} W".format),
            ),
            sort_by_name=True,
        ),
    ),
    workload_columns=(
        Column(message("GPU"), gpu.WORKLOAD_UTILIZATION, "level", percentage, order=40),
        Column(message("GPU memory"), gpu.WORKLOAD_MEMORY, "level", size, order=50),
    ),
)
