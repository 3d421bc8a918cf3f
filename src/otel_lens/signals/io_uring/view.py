"""Each workload's io_uring requests, by operation."""

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, count, percentile, volume
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.semconv.io_uring import DURATION, IO, OPERATION, REQUESTS


class Operation(Row):
    title = "io_uring requests"
    metrics = (REQUESTS, DURATION, IO)
    labels = ("Workload", "Operation")
    figures = ("Requests", "Bytes", "Failed", "p50", "p99")

    def __init__(self) -> None:
        self._completions = Totals()
        self._requests = self._bytes = self._failed = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(OPERATION, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._completions.add(point.value)
            self._failed += point.value.count if ERROR_TYPE in point.attributes else 0
        elif point.metric == IO:
            self._bytes += point.value
        else:
            self._requests += point.value

    def weight(self) -> tuple[float, ...]:
        return self._bytes, self._requests

    def cells(self) -> tuple[str, ...]:
        return (
            count(self._requests),
            volume(self._bytes),
            count(self._failed),
            percentile(self._completions, 50),
            percentile(self._completions, 99),
        )
