"""The report's table of the packets that this host dropped."""

from otel_lens.lang import Translator
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import NOTHING, count
from otel_lens.report.tables import TableRow
from otel_lens.semconv.tcp import DROPS, REASON
from otel_lens.signals.tcp.sockets import socket_name


class PacketDropRow(TableRow):
    """One workload's packets that were dropped for one reason, at one socket if that is known."""

    title = "Packets dropped"
    metrics = (DROPS,)
    labels = ("Workload", "Reason", "Socket")
    figures = ("Packets",)

    def __init__(self) -> None:
        self._packets = 0.0

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return (
            point.workload.name,
            str(point.attributes.get(REASON, "")),
            socket_name(point.attributes) or NOTHING,
        )

    def add(self, point: Point) -> None:
        if not isinstance(point.value, Totals):
            self._packets += point.value

    def weight(self) -> tuple[float, ...]:
        return (self._packets,)

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (count(self._packets),)
