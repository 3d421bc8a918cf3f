"""What the agent lost."""

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, count
from otel_lens.semconv.common import DROP_REASON, DROPPED, PROBE


class Dropped(Row):
    title = "Dropped by otel-lens"
    metrics = (DROPPED,)
    labels = ("Where", "Reason")
    figures = ("Count",)
    place = 1

    def __init__(self) -> None:
        self._count = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return str(point.attributes.get(PROBE, "")), str(point.attributes.get(DROP_REASON, ""))

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals):
            self._count += point.value

    def weight(self) -> tuple[float, ...]:
        return (self._count,)

    def cells(self) -> tuple[str, ...]:
        return (count(self._count),)
