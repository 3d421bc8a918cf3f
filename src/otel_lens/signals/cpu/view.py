"""Each workload's time on a CPU, and waiting for one."""

from collections import defaultdict

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, duration, percentile
from otel_lens.semconv.common import CPU_MODE
from otel_lens.semconv.cpu import THROTTLED_TIME, TIME, WAIT_DURATION


class Cpu(Row):
    title = "CPU"
    metrics = (TIME, WAIT_DURATION, THROTTLED_TIME)
    labels = ("Workload",)
    figures = ("User", "System", "Waited", "Wait p99", "Throttled")

    def __init__(self) -> None:
        self._waits = Totals()
        self._seconds: defaultdict[object, float] = defaultdict(float)

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._waits.add(point.value)
        else:
            self._seconds[point.attributes.get(CPU_MODE, "throttled")] += point.value

    def weight(self) -> tuple[float, ...]:
        return (round(self._seconds["user"] + self._seconds["system"] + self._waits.busy_ns / 1e9, 6),)

    def cells(self) -> tuple[str, ...]:
        return (
            duration(self._seconds["user"]),
            duration(self._seconds["system"]),
            duration(self._waits.busy_ns / 1e9),
            percentile(self._waits, 99),
            duration(self._seconds["throttled"]),
        )
