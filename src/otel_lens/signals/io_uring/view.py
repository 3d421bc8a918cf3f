"""How the report and the page show requests to io_uring."""

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import count, percentile, volume
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.semconv.io_uring import CPU_TIME, DURATION, IO, OPERATION, PINNED_PAGES, QUEUE_DEPTH, REQUESTS
from otel_lens.signals.io_uring.submitter_table import SubmitterRow


class RequestRow(TableRow):
    """One workload's io_uring requests of one operation."""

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

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (
            count(self._requests),
            volume(self._bytes),
            count(self._failed),
            percentile(self._completions, 50),
            percentile(self._completions, 99),
        )


VIEW = View(
    tables=(RequestRow, SubmitterRow),
    charts=ChartTitles(
        order=90,
        titles={
            IO: message("io_uring traffic"),
            DURATION: message("io_uring latency"),
        },
    ),
    minor_charts=ChartTitles(
        order=50,
        titles={
            REQUESTS: message("Requests to io_uring"),
            QUEUE_DEPTH: message("Depth of io_uring queues"),
            CPU_TIME: message("CPU spent submitting to io_uring"),
            PINNED_PAGES: message("Pages pinned for io_uring"),
        },
    ),
)
