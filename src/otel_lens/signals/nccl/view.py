"""Each rank's calls into NCCL."""

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.tables import NOTHING, Row, count, volume
from otel_lens.semconv import nccl
from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import ERROR_TYPE


class NcclCalls(Row):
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

    def cells(self) -> tuple[str, ...]:
        calls, data, time = self._sums.values()
        return count(calls), count(self._failed), seconds(time), volume(data)
