"""Each workload's requests to each disk."""

from collections import defaultdict

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, count, percentile, volume
from otel_lens.semconv.block import DEVICE, DURATION, IO
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION


class Disk(Row):
    title = "Disks"
    metrics = (IO, DURATION)
    labels = ("Workload", "Disk")
    figures = ("Read", "Written", "Requests", "Failed", "p50", "p99")

    def __init__(self) -> None:
        self._requests = Totals()
        self._failed = 0
        self._bytes: defaultdict[object, float] = defaultdict(float)

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(DEVICE, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._requests.add(point.value)
            self._failed += point.value.count if ERROR_TYPE in point.attributes else 0
        else:
            self._bytes[point.attributes.get(IO_DIRECTION)] += point.value

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._requests.busy_ns // 1000

    def cells(self) -> tuple[str, ...]:
        return (
            volume(self._bytes["read"]),
            volume(self._bytes["write"]),
            count(self._requests.count),
            count(self._failed),
            percentile(self._requests, 50),
            percentile(self._requests, 99),
        )
