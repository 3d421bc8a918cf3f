"""How the report and the page show calls into NCCL."""

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import NOTHING, count, volume
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv import nccl
from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import ERROR_TYPE


class NcclCallRow(TableRow):
    """One rank's calls of one NCCL operation."""

    title = "NCCL calls"
    metrics = (nccl.CALLS, nccl.IO, nccl.TIME)
    labels = ("Workload", "Rank", "Call")
    figures = ("Calls", "Failed", "Time", "Data")

    def __init__(self) -> None:
        self._sums: dict[str, float] = dict.fromkeys((metric.name for metric in self.metrics), 0.0)
        self._failed = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        rank, operation = point.attributes.get(RANK, NOTHING), point.attributes.get(nccl.OPERATION, "")
        return point.workload.name, str(rank), str(operation)

    def add(self, point: Point) -> None:
        assert not isinstance(point.value, Totals)
        self._sums[point.metric.name] += point.value
        if point.metric.name == nccl.CALLS.name and ERROR_TYPE in point.attributes:
            self._failed += point.value

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._sums[nccl.IO.name]

    def cells(self, _: Translator) -> tuple[str, ...]:
        calls, data, time = self._sums.values()
        return count(calls), count(self._failed), seconds(time), volume(data)


VIEW = View(
    tables=(NcclCallRow,),
    charts=ChartTitles(order=30, titles={nccl.TIME: message("Time in NCCL calls")}),
    minor_charts=ChartTitles(
        order=30,
        titles={
            nccl.CALLS: message("Calls to NCCL"),
            nccl.IO: message("Data passed to NCCL"),
        },
    ),
    span_colours={"nccl": "gpu_sync"},
)
