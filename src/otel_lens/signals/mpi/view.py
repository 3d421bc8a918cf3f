"""How the report and the page show calls into MPI."""

import re

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.model.text import seconds, size
from otel_lens.report.cells import NOTHING, count
from otel_lens.report.outline import Outline
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv import mpi
from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import ERROR_TYPE

#: Matches the role of a launcher of Open MPI, MPICH or Intel MPI.
_LAUNCHER = re.compile(r"(?:\w+ )?(?:mpirun|mpiexec|orterun|orted|prterun|prted|hydra_pmi_proxy)\b")


class MpiCallRow(TableRow):
    """One rank's calls of one MPI operation.

    Its data is marked `≤` if a buffer's capacity stood in for a message's size, and is `?` if a size is
    unknown.
    """

    title = "MPI calls"
    metrics = (mpi.CALLS, mpi.IO, mpi.TIME)
    labels = ("Workload", "Rank", "Call")
    figures = ("Calls", "Failed", "Time", "Data")

    def __init__(self) -> None:
        self._sums: dict[str, float] = dict.fromkeys((metric.name for metric in self.metrics), 0.0)
        self._failed = 0.0
        self._sizings: set[object] = set()

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        rank, operation = point.attributes.get(RANK, NOTHING), point.attributes.get(mpi.OPERATION, "")
        return point.workload.name, str(rank), str(operation)

    def add(self, point: Point) -> None:
        assert not isinstance(point.value, Totals)
        self._sums[point.metric.name] += point.value
        self._sizings.add(point.attributes.get(mpi.SIZING))
        if point.metric.name == mpi.CALLS.name and ERROR_TYPE in point.attributes:
            self._failed += point.value

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._sums[mpi.TIME.name]

    def cells(self, _: Translator) -> tuple[str, ...]:
        calls, data, time = self._sums.values()
        written = f"{'≤ ' * ('capacity' in self._sizings)}{size(data)}" if data else NOTHING
        return (
            count(calls),
            count(self._failed),
            seconds(time),
            "?" if "unknown" in self._sizings else written,
        )


def _advice(outline: Outline, _: Translator) -> str | None:
    if outline.lacks("mpi") and any(map(_LAUNCHER.match, outline.roles)):
        return _("This is an MPI job. Add `--probes +mpi` to time its calls and find a rank that is late.")
    return None


VIEW = View(
    advice=_advice,
    tables=(MpiCallRow,),
    charts=ChartTitles(order=40, titles={mpi.TIME: message("Time in MPI calls")}),
    minor_charts=ChartTitles(
        order=40,
        titles={
            mpi.CALLS: message("Calls to MPI"),
            mpi.IO: message("Data passed to MPI"),
        },
    ),
    span_colours={"mpi": "network"},
)
