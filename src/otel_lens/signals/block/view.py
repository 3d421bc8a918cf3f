"""How the report, the page and `top` show requests to disks."""

from collections import defaultdict

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import count, percentile, rate, throughput, volume
from otel_lens.report.tables import TableRow
from otel_lens.report.top.columns import Column, Panel, failed, having
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.block import DEVICE, DURATION, IO, QUEUED
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION


class DiskRow(TableRow):
    """One workload's requests to one disk."""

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

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (
            volume(self._bytes["read"]),
            volume(self._bytes["write"]),
            count(self._requests.count),
            count(self._failed),
            percentile(self._requests, 50),
            percentile(self._requests, 99),
        )


VIEW = View(
    tables=(DiskRow,),
    charts=ChartTitles(
        order=70,
        titles={
            IO: message("Disk traffic"),
            DURATION: message("Disk latency"),
        },
    ),
    minor_charts=ChartTitles(order=60, titles={QUEUED: message("Time queued for a disk")}),
    span_colours={"block": "disk"},
    panels=(
        Panel(
            title=message("Disks"),
            order=20,
            row_name=lambda point: str(point.attributes.get(DEVICE, "")),
            columns=(
                Column(message("Requests"), DURATION, "rate", rate, sparkline_scale=10),
                Column(message("p99"), DURATION, "p99", seconds, sparkline_scale=0.01),
                Column(message("Failed"), DURATION, "failures", count, accepts=failed),
                Column(message("Read"), IO, "rate", throughput, accepts=having(IO_DIRECTION, "read")),
                Column(message("Written"), IO, "rate", throughput, accepts=having(IO_DIRECTION, "write")),
            ),
        ),
    ),
    workload_columns=(Column(message("Disk"), IO, "rate", throughput, sparkline_scale=2**20, order=30),),
)
