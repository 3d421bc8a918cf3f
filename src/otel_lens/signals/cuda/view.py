"""How the report and the page show calls into the CUDA driver."""

from collections import Counter

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import NOTHING, count, duration
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv import cuda
from otel_lens.semconv.common import ERROR_TYPE

_COPIED = {
    cuda.HOST_TO_DEVICE: message("{size:size} to GPU"),
    cuda.DEVICE_TO_HOST: message("{size:size} from GPU"),
}
_COPIED_OTHERWISE = message("{size:size} other")


class CudaCallRow(TableRow):
    """One workload's calls of one CUDA operation. `~` marks a time that is an estimate."""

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
            self._copied[_COPIED.get(str(direction), _COPIED_OTHERWISE)] += int(point.value)

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._sums[cuda.TIME.name]

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (
            count(self._sums[cuda.CALLS.name]),
            count(self._failed),
            "~" * self._estimated + seconds(self._sums[cuda.TIME.name]),
            duration(self._sums[cuda.WAITED.name]),
            ", ".join(_(way, size=amount) for way, amount in (+self._copied).most_common()) or NOTHING,
        )


VIEW = View(
    tables=(CudaCallRow,),
    charts=ChartTitles(
        order=20,
        titles={
            cuda.TIME: message("Time in CUDA calls"),
            cuda.MEMCPY_IO: message("Data copied by CUDA"),
        },
    ),
    minor_charts=ChartTitles(
        order=20,
        titles={
            cuda.CALLS: message("Calls to CUDA"),
            cuda.WAITED: message("Waiting for the GPU"),
        },
    ),
    span_colours={"cuda memcpy": "gpu_copy", "cuda": "gpu_sync"},
)
