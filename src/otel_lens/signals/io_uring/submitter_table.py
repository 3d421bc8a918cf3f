"""The report's table of what submitting to io_uring costs."""

from collections import defaultdict

from otel_lens.lang import Translator
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.cells import NOTHING, count, duration
from otel_lens.report.tables import TableRow
from otel_lens.semconv import Metric
from otel_lens.semconv.io_uring import BUFFERS, CPU_TIME, IO, PINNED_PAGES, QUEUE_DEPTH


class SubmitterRow(TableRow):
    """One workload's queue depth, CPU time and use of registered buffers."""

    title = "io_uring submitters"
    metrics = (IO, QUEUE_DEPTH, CPU_TIME, PINNED_PAGES)
    labels = ("Workload",)
    figures = ("Mean depth", "CPU time", "CPU a MiB", "Registered buffers", "Pages pinned")

    def __init__(self) -> None:
        self._sums: defaultdict[Metric, float] = defaultdict(float)
        self._bytes: defaultdict[object, float] = defaultdict(float)
        self._depth_samples = 0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals) and point.value:
            self._sums[point.metric] += point.value
            self._depth_samples += point.metric == QUEUE_DEPTH
            if point.metric == IO:
                self._bytes[point.attributes.get(BUFFERS)] += point.value

    def weight(self) -> tuple[float, ...]:
        return (round(self._sums[CPU_TIME], 6),)

    def cells(self, _: Translator) -> tuple[str, ...]:
        cpu, moved = self._sums[CPU_TIME], self._sums[IO]
        buffered = self._bytes["registered"] + self._bytes["plain"]
        return (
            f"{self._sums[QUEUE_DEPTH] / self._depth_samples:.1f}" if self._depth_samples else NOTHING,
            duration(cpu),
            seconds(cpu / moved * 2**20) if cpu and moved else NOTHING,
            f"{self._bytes['registered'] / buffered:.0%}" if buffered else NOTHING,
            count(self._sums[PINNED_PAGES]),
        )
