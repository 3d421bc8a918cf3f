"""Each GPU's load, memory, heat and power."""

from collections import defaultdict
from collections.abc import Callable

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import size
from otel_lens.report.tables import NOTHING, Row
from otel_lens.semconv import Metric, gpu


class Gpu(Row):
    title = "GPUs"
    metrics = (gpu.UTILIZATION, gpu.MEMORY_USAGE, gpu.MEMORY_LIMIT, gpu.TEMPERATURE, gpu.POWER)
    labels = ("GPU", "Model")
    figures = ("Mean busy", "Peak memory", "Of", "Hottest", "Mean power")
    place = -1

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

    def cells(self) -> tuple[str, ...]:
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
