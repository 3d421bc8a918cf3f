"""Each workload's processes, and how they ended."""

from collections import Counter

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds
from otel_lens.report.tables import NOTHING, Row, by_cause, count
from otel_lens.semconv.process import EXECS, LIFETIME, OUTCOME, SIGNAL


class Processes(Row):
    title = "Processes"
    metrics = (EXECS, LIFETIME)
    labels = ("Workload",)
    figures = ("Execs", "Exits", "Non-zero", "By signal", "Mean life")
    place = 1

    def __init__(self) -> None:
        self._execs = self._failed = self._crashed = 0.0
        self._lives = Totals()
        self._signals: Counter[str] = Counter()

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (point.workload.name,)

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals):
            self._execs += point.value
            return
        self._lives.add(point.value)
        outcome = point.attributes.get(OUTCOME)
        self._failed += point.value.count * (outcome == "failure")
        self._crashed += point.value.count * (outcome == "crash")
        if signal := point.attributes.get(SIGNAL):
            self._signals[str(signal)] += point.value.count

    def weight(self) -> tuple[float, ...]:
        return self._crashed, self._lives.busy_ns // 1000

    def cells(self) -> tuple[str, ...]:
        exits = self._lives.count
        signals = by_cause(self._signals, self._)
        mean = seconds(self._lives.busy_ns / exits / 1e9) if exits else NOTHING
        return count(self._execs), count(exits), count(self._failed), signals, mean
