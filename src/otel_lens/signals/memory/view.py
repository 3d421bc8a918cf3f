"""Each workload's time lost to memory."""

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, count, duration
from otel_lens.semconv.memory import MAJOR_FAULT_TIME, MAJOR_FAULTS, RECLAIM_DURATION


class Stalls(Row):
    title = "Memory stalls"
    metrics = (RECLAIM_DURATION, MAJOR_FAULTS, MAJOR_FAULT_TIME)
    labels = ("Workload",)
    figures = ("In reclaim", "Major faults", "In faults")

    def __init__(self) -> None:
        self._reclaim_s = self._faults = self._fault_s = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._reclaim_s += point.value.busy_ns / 1e9
        elif point.metric == MAJOR_FAULTS:
            self._faults += point.value
        else:
            self._fault_s += point.value

    def weight(self) -> tuple[float, ...]:
        return round(self._reclaim_s + self._fault_s, 6), self._faults

    def cells(self) -> tuple[str, ...]:
        return duration(self._reclaim_s), count(self._faults), duration(self._fault_s)
