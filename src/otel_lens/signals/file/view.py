"""How the report and the page show operations on files."""

from collections import defaultdict

from otel_lens.lang import Translator, message
from otel_lens.model import Totals
from otel_lens.model.records import Point
from otel_lens.report.cells import count, percentile, volume
from otel_lens.report.outline import Outline
from otel_lens.report.tables import TableRow
from otel_lens.report.view import ChartTitles, View
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION
from otel_lens.semconv.file import CALLS, DURATION, IO, MOUNT_POINT

#: The probe is suggested if a command, a role or the spans waited this long for disks, and for this share.
_LEAST_WAIT_S, _LEAST_SHARE = 0.25, 0.1


class MountRow(TableRow):
    """One workload's operations on one mount."""

    title = "Files"
    metrics = (IO, CALLS, DURATION)
    labels = ("Workload", "Mount")
    figures = ("Read", "Written", "Calls", "Failed", "p50", "p99")

    def __init__(self) -> None:
        self._calls = Totals()
        self._failed = 0.0
        self._bytes: defaultdict[object, float] = defaultdict(float)

    @staticmethod
    def label(point: Point) -> tuple[str, ...]:
        return point.workload.name, str(point.attributes.get(MOUNT_POINT, ""))

    def add(self, point: Point) -> None:
        if isinstance(point.value, Totals):
            self._calls.add(point.value)
        elif point.metric.name == IO.name:
            self._bytes[point.attributes.get(IO_DIRECTION)] += point.value
        elif point.attributes.get(ERROR_TYPE, "ENOENT") != "ENOENT":
            # A missing file is no failure, because programs search for files by trying to open them.
            self._failed += point.value

    def weight(self) -> tuple[float, ...]:
        return self._failed, self._calls.busy_ns // 1000

    def cells(self, _: Translator) -> tuple[str, ...]:
        return (
            volume(self._bytes["read"]),
            volume(self._bytes["write"]),
            count(self._calls.count),
            count(self._failed),
            percentile(self._calls, 50),
            percentile(self._calls, 99),
        )


def _advice(outline: Outline, _: Translator) -> str | None:
    budgets = *(run.parts for run in outline.runs.values()), *outline.role_parts.values(), outline.span_parts
    if outline.lacks("file") and any(
        one.get("disk", 0) >= max(_LEAST_WAIT_S, _LEAST_SHARE * sum(one.values())) for one in budgets
    ):
        return _("Time went to disks and files. Add `--probes +file` to see which files, and which calls.")
    return None


VIEW = View(
    advice=_advice,
    tables=(MountRow,),
    charts=ChartTitles(
        order=80,
        titles={
            IO: message("File traffic"),
            DURATION: message("File latency"),
        },
    ),
    minor_charts=ChartTitles(order=70, titles={CALLS: message("Operations on files")}),
    span_colours={"file": "disk"},
)
