"""The last minute of records. Time is whole seconds since watching began, and the caller tells it."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from otel_lens.lang import message
from otel_lens.model import Totals, Verdict
from otel_lens.model.records import Point, Record
from otel_lens.model.verdict import SEVERITY
from otel_lens.report.extent import Extent
from otel_lens.report.findings import Finding, Findings
from otel_lens.report.top.columns import PANELS, Column, Panel
from otel_lens.semconv.agent import PROBE_STATUS
from otel_lens.semconv.common import DROP_REASON, DROPPED, PROBE

KEPT_S = 60
#: Figures are taken over this long, as verdicts are. A nearly idle process's CPU time comes no oftener.
RECENT_S = 10
KEPT_ROWS = 1000
KEPT_PASSING = 200
OTHERS = message("(others)")

#: An idle GPU is sampled only every few seconds.
_LEVEL_LASTS_S = 7


class History:
    """One cell's values by second."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._values: dict[int, float] = {}
        self._events: dict[int, Totals] = {}

    def add(self, point: Point, now: int) -> None:
        value, shows = point.value, self._column.shows
        lasted_s = 1 if shows in ("level", "faults") else max((point.time_ns - point.start_ns) / 1e9, 0.5)
        amount = (
            (value.busy_ns / 1e9 if shows == "busy" else value.count) if isinstance(value, Totals) else value
        )
        for second in range(now - min(max(round(lasted_s), 1), KEPT_S) + 1, now + 1):
            if isinstance(value, Totals) and shows == "p99":
                self._events.setdefault(second, Totals()).add(value)
            else:
                self._values[second] = self._values.get(second, 0) + amount / lasted_s

    def forget_before(self, second: int) -> bool:
        """Whether anything is left."""
        for kept in self._values, self._events:
            while kept and (oldest := next(iter(kept))) < second:
                del kept[oldest]
        return bool(self._values or self._events)

    def over(self, last: int, seconds: int) -> float | None:
        """The figure for the seconds that end with `last`. None if nothing happened."""
        period = range(last, last - seconds, -1)
        if self._column.shows == "level":
            period = range(last, last - _LEVEL_LASTS_S, -1)
            return next((self._values[second] for second in period if second in self._values), None)
        if self._column.shows == "faults":
            return sum(self._values.values()) or None
        if self._column.shows == "p99":
            totals = Totals()
            for second in self._events.keys() & period:
                totals.add(self._events[second])
            return totals.percentile(99) / 1e9 or None
        return sum(self._values.get(second, 0) for second in period) / seconds or None


Row = dict[Column, History]


@dataclass(slots=True)
class _Passing:
    verdict: Verdict
    second: int


class Board:
    def __init__(self) -> None:
        self.rows: dict[Panel, dict[str, Row]] = {panel: {} for panel in PANELS}
        #: Since the start, by probe and reason.
        self.dropped: Counter[tuple[str, str]] = Counter()
        #: Why each probe that sees only part of its signal does so.
        self.limited: dict[str, str] = {}
        self.extent = Extent()
        self._columns: defaultdict[str, list[tuple[Panel, Column]]] = defaultdict(list)
        for panel in PANELS:
            for column in panel.columns:
                self._columns[column.metric.name].append((panel, column))
        #: Each open incident's verdicts.
        self._open: dict[str, list[Verdict]] = {}
        #: The latest of each verdict that no closing will follow, the oldest first.
        self._passing: dict[Hashable, _Passing] = {}
        self._collection = 0, 0

    def add(self, record: Record, now: int) -> None:
        if isinstance(record, Verdict):
            self.extent.add(record.owner.workload, record.time_ns)
            self._add_verdict(record, now)
        elif isinstance(record, Point):
            if record.time_ns != self._collection[0]:  # Each collection has a second of its own.
                self.extent.add(record.workload, record.time_ns)
                self._collection = record.time_ns, max(now, self._collection[1] + 1)
            self._add_point(record, self._collection[1])

    def forget(self, now: int) -> None:
        for rows in self.rows.values():
            for name, row in list(rows.items()):
                if not sum(history.forget_before(now - KEPT_S) for history in row.values()):
                    del rows[name]
        self._passing = {key: one for key, one in self._passing.items() if one.second >= now - KEPT_S}

    def latest(self, now: int) -> int:
        """The last second whose metrics are in. A second with no activity may have none."""
        return max(self._collection[1], now - 1)

    def findings(self) -> list[Finding]:
        findings = Findings()
        for verdicts in (*self._open.values(), [one.verdict for one in self._passing.values()]):
            for verdict in verdicts:
                findings.add(verdict)
        return findings.in_order()

    def _add_verdict(self, verdict: Verdict, now: int) -> None:
        if verdict.incident_id and verdict.incident_state != "closed":
            self._open.setdefault(verdict.incident_id, []).append(verdict)
            return
        self._open.pop(verdict.incident_id or "", None)
        key = verdict.incident_id or (verdict.kind, verdict.owner.workload, verdict.case, verdict.level)
        self._passing.pop(key, None)
        self._passing[key] = _Passing(verdict, now)
        if len(self._passing) > KEPT_PASSING:
            del self._passing[min(self._passing, key=lambda key: SEVERITY[self._passing[key].verdict.level])]

    def _add_point(self, point: Point, now: int) -> None:
        if point.metric is DROPPED and not isinstance(point.value, Totals):
            where = str(point.attributes.get(PROBE, "")), str(point.attributes.get(DROP_REASON, ""))
            self.dropped[where] += int(point.value)
        elif point.metric is PROBE_STATUS:
            probe, state, reason = (str(point.attributes.get(key, "")) for key in PROBE_STATUS.by)
            if state == "limited" and point.value:
                self.limited[probe] = reason
            elif self.limited.get(probe) == reason:
                del self.limited[probe]
        for panel, column in self._columns.get(point.metric.name, ()):
            if column.takes(point):
                rows, name = self.rows[panel], panel.name(point)
                if not name or (name not in rows and len(rows) >= KEPT_ROWS):
                    name = OTHERS
                row = rows.setdefault(name, {})
                if column not in row:
                    row[column] = History(column)
                row[column].add(point, now)
