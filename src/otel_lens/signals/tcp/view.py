"""Each workload's connections to each peer."""

from collections import Counter

from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.tables import Row, by_cause, count, percentile
from otel_lens.semconv.common import ERROR_TYPE
from otel_lens.semconv.tcp import CONNECT_DURATION, PEER_ADDRESS, PEER_PORT, RETRANSMITS


class Peer(Row):
    title = "TCP peers"
    metrics = (CONNECT_DURATION, RETRANSMITS)
    labels = ("Workload", "Peer")
    figures = ("Connects", "Failed", "p99", "Resent")

    def __init__(self) -> None:
        self._connects = Totals()
        self._errors: Counter[str] = Counter()
        self._resent = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        peer = str(point.attributes.get(PEER_ADDRESS, ""))
        if port := point.attributes.get(PEER_PORT):
            peer = f"[{peer}]:{port}" if ":" in peer else f"{peer}:{port}"
        return point.workload.name, peer

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._connects.add(point.value)
            if error := point.attributes.get(ERROR_TYPE):
                self._errors[str(error)] += point.value.count
        else:
            self._resent += point.value

    def weight(self) -> tuple[float, ...]:
        return self._errors.total() + self._resent, self._connects.busy_ns // 1000

    def cells(self) -> tuple[str, ...]:
        failed = by_cause(self._errors, self._)
        return count(self._connects.count), failed, percentile(self._connects, 99), count(self._resent)
