"""Each workload's calls into the CUDA driver."""

from collections import Counter

from otel_lens.lang import message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.tables import NOTHING, Row, count, duration
from otel_lens.semconv import cuda
from otel_lens.semconv.common import ERROR_TYPE

_ARROWS = {
    cuda.HOST_TO_DEVICE: message("{size:size} to GPU"),
    cuda.DEVICE_TO_HOST: message("{size:size} from GPU"),
}
_OTHER = message("{size:size} other")


class CudaCalls(Row):
    title = "CUDA calls"
    metrics = (cuda.CALLS, cuda.TIME, cuda.WAITED, cuda.MEMCPY_IO)
    labels = ("Workload", "Call")
    figures = ("Calls", "Failed", "Time", "Waiting", "Copied")

    def __init__(self) -> None:
        self._sums: dict[str, float] = dict.fromkeys((metric.name for metric in self.metrics), 0.0)
        self._copied: Counter[str] = Counter()
        self._failed = 0.0
        self._estimated = False

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(cuda.OPERATION, cuda.MEMCPY))

    def add(self, point: Point) -> None:
        assert not isinstance(point.value, Totals)
        self._sums[point.metric.name] += point.value
        self._failed += point.value if ERROR_TYPE in point.attributes else 0
        self._estimated |= cuda.ESTIMATED in point.attributes
        if direction := point.attributes.get(cuda.DIRECTION):
            self._copied[_ARROWS.get(str(direction), _OTHER)] += int(point.value)

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._sums[cuda.TIME.name]

    def cells(self) -> tuple[str, ...]:
        return (
            count(self._sums[cuda.CALLS.name]),
            count(self._failed),
            "~" * self._estimated + seconds(self._sums[cuda.TIME.name]),
            duration(self._sums[cuda.WAITED.name]),
            ", ".join(self._(way, size=amount) for way, amount in (+self._copied).most_common()) or NOTHING,
        )
