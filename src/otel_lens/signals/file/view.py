"""Each workload's operations on each mount."""

from collections import defaultdict

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, count, percentile, volume
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION
from otel_lens.semconv.file import CALLS, DURATION, IO, MOUNT_POINT


class Mount(Row):
    title = "Files"
    metrics = (IO, CALLS, DURATION)
    labels = ("Workload", "Mount")
    figures = ("Read", "Written", "Calls", "Failed", "p50", "p99")

    def __init__(self) -> None:
        self._calls = Totals()
        self._failed = 0.0
        self._bytes: defaultdict[object, float] = defaultdict(float)

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(MOUNT_POINT, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._calls.add(point.value)
        elif point.metric.name == IO.name:
            self._bytes[point.attributes.get(IO_DIRECTION)] += point.value
        elif point.attributes.get(ERROR_TYPE, "ENOENT") != "ENOENT":  # programs search for files by opening
            self._failed += point.value

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._calls.busy_ns // 1000

    def cells(self) -> tuple[str, ...]:
        return (
            volume(self._bytes["read"]),
            volume(self._bytes["write"]),
            count(self._calls.count),
            count(self._failed),
            percentile(self._calls, 50),
            percentile(self._calls, 99),
        )
