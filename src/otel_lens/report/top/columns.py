"""What each table of the live view shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from otel_lens.lang import message
from otel_lens.model.records import Point
from otel_lens.model.text import seconds, size
from otel_lens.report.tables import count
from otel_lens.semconv import Metric, block, cpu, gpu, tcp
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION
from otel_lens.signals.tcp.view import Peer


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    metric: Metric
    #: A histogram's rate is of its events, and `busy` is the share of time that they took.
    #: `faults` are counted over all that is kept, so that a burst is not missed.
    shows: Literal["rate", "busy", "p99", "level", "faults"]
    write: Callable[[float], str]
    takes: Callable[[Point], bool] = lambda point: True
    #: With this it has a sparkline, whose full height is this much or its highest value.
    spark: float | None = None


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    name: Callable[[Point], str]
    #: The last go first when the terminal is narrow. The first orders the rows, unless `by_name`.
    columns: tuple[Column, ...]
    by_name: bool = False


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 or not share else "<1%"


def _rate(value: float) -> str:
    return f"{value:,.0f}/s" if value >= 9.95 else f"{value:.1f}/s"


def _speed(value: float) -> str:
    return f"{size(value)}/s"


def _failed(point: Point) -> bool:
    return ERROR_TYPE in point.attributes


def _where(key: str, value: str) -> Callable[[Point], bool]:
    return lambda point: point.attributes.get(key) == value


_MIB = 2**20

WORKLOADS = Panel(
    message("Workloads"),
    lambda point: point.workload.name,
    (
        Column(message("CPU"), cpu.TIME, "rate", _percent, spark=1),
        Column(message("CPU wait"), cpu.WAIT_DURATION, "busy", _percent),
        Column(message("Disk"), block.IO, "rate", _speed, spark=_MIB),
        Column(message("GPU"), gpu.WORKLOAD_UTILIZATION, "level", _percent),
        Column(message("GPU memory"), gpu.WORKLOAD_MEMORY, "level", size),
        Column(message("Connects"), tcp.CONNECT_DURATION, "rate", _rate),
    ),
)
PANELS = (
    WORKLOADS,
    Panel(
        message("GPUs"),
        lambda point: str(point.attributes.get(gpu.NAME, "")),
        (
            Column(message("Busy"), gpu.UTILIZATION, "level", _percent, _where(gpu.TASK, "general"), spark=1),
            Column(message("Memory used"), gpu.MEMORY_USAGE, "level", size),
            Column(message("Of"), gpu.MEMORY_LIMIT, "level", size),
            Column(message("Heat"), gpu.TEMPERATURE, "level", "{:.0f} C".format),
            Column(message("Power"), gpu.POWER, "level", "{:.0f} W".format),
        ),
        by_name=True,
    ),
    Panel(
        message("Disks"),
        lambda point: str(point.attributes.get(block.DEVICE, "")),
        (
            Column(message("Requests"), block.DURATION, "rate", _rate, spark=10),
            Column(message("p99"), block.DURATION, "p99", seconds, spark=0.01),
            Column(message("Failed"), block.DURATION, "faults", count, _failed),
            Column(message("Read"), block.IO, "rate", _speed, _where(IO_DIRECTION, "read")),
            Column(message("Written"), block.IO, "rate", _speed, _where(IO_DIRECTION, "write")),
        ),
    ),
    Panel(
        message("TCP peers"),
        lambda point: Peer.label(point)[1],
        (
            Column(message("Connects"), tcp.CONNECT_DURATION, "rate", _rate, spark=5),
            Column(message("Failed"), tcp.CONNECT_DURATION, "faults", count, _failed),
            Column(message("p99"), tcp.CONNECT_DURATION, "p99", seconds, spark=0.01),
            Column(message("Resent"), tcp.RETRANSMITS, "faults", count),
        ),
    ),
)
