"""Holds the last minute of records for `top`.

The caller passes the time as `now`, in whole seconds since watching began.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from otel_lens.model import Totals, Verdict
from otel_lens.model.records import Point, Record
from otel_lens.model.verdict import SEVERITY
from otel_lens.report import catalog
from otel_lens.report.extent import Extent
from otel_lens.report.span_costs import cost_s
from otel_lens.report.tables import OTHERS
from otel_lens.report.top.columns import Column, Panel
from otel_lens.report.verdict_groups import VerdictGroup, VerdictGroups, group_key
from otel_lens.semconv.agent import PROBE_STATUS
from otel_lens.semconv.common import DROP_REASON, DROPPED, PROBE

KEPT_S = 60
#: Figures cover this long, as verdicts do. A nearly idle process's CPU time arrives only this often.
RECENT_S = 10
KEPT_ROWS = 1000
#: The limit on entries that are not open incidents. The least severe go first, and of those the cheapest.
KEPT_VERDICTS = 200
#: The limit on an entry's verdicts. It is more than a workload's spans can get in a minute.
_KEPT_REPEATS = 1500

#: A gauge's sample is shown for this long, because an idle device is sampled only every few seconds.
_LEVEL_LASTS_S = 7


class CellHistory:
    """The values behind one cell of a panel, by second."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._values: dict[int, float] = {}
        self._events: dict[int, Totals] = {}

    def add(self, point: Point, now: int) -> None:
        """Spreads a point evenly over the seconds that it covers, which end at `now`."""
        value, statistic = point.value, self._column.statistic
        lasted_s = (
            1 if statistic in ("level", "failures") else max((point.time_ns - point.start_ns) / 1e9, 0.5)
        )
        amount = (
            (value.busy_ns / 1e9 if statistic == "busy" else value.count)
            if isinstance(value, Totals)
            else value
        )
        for second in range(now - min(max(round(lasted_s), 1), KEPT_S) + 1, now + 1):
            if isinstance(value, Totals) and statistic == "p99":
                self._events.setdefault(second, Totals()).add(value)
            else:
                self._values[second] = self._values.get(second, 0) + amount / lasted_s

    def forget_before(self, second: int) -> bool:
        """Drops the values from before that second, and returns whether any are left."""
        for kept in self._values, self._events:
            while kept and (oldest := next(iter(kept))) < second:
                del kept[oldest]
        return bool(self._values or self._events)

    def over(self, last: int, seconds: int) -> float | None:
        """Returns the column's figure for the `seconds` that end with `last`, or None if all was idle."""
        period = range(last, last - seconds, -1)
        if self._column.statistic == "level":
            period = range(last, last - _LEVEL_LASTS_S, -1)
            return next((self._values[second] for second in period if second in self._values), None)
        if self._column.statistic == "failures":
            return sum(self._values.values()) or None
        if self._column.statistic == "p99":
            totals = Totals()
            for second in self._events.keys() & period:
                totals.add(self._events[second])
            return totals.percentile(99) / 1e9 or None
        return sum(self._values.get(second, 0) for second in period) / seconds or None


#: The cells of one row of a panel.
PanelRow = dict[Column, CellHistory]


@dataclass(slots=True)
class _RecentEntry:
    """The last minute's verdicts of one group, each with the second at which it came."""

    verdicts: deque[tuple[int, Verdict]]
    cost_s: float = 0

    def worth(self) -> tuple[int, float]:
        return SEVERITY[self.verdicts[-1][1].level], self.cost_s or math.inf


class Board:
    """Collects what `top` shows: the panels' rows, the verdicts, and the agent's own troubles."""

    def __init__(self) -> None:
        self.rows: dict[Panel, dict[str, PanelRow]] = {panel: {} for panel in catalog.panels()}
        #: What the agent has dropped since the start, by probe and reason.
        self.dropped: Counter[tuple[str, str]] = Counter()
        #: The probes that see only some of their events, each with the reason.
        self.limited: dict[str, str] = {}
        self.extent = Extent()
        self._columns: defaultdict[str, list[tuple[Panel, Column]]] = defaultdict(list)
        for panel in self.rows:
            for column in panel.columns:
                self._columns[column.metric.name].append((panel, column))
        #: Each open incident's verdicts.
        self._open: dict[str, list[Verdict]] = {}
        #: Closed incidents, and the verdicts outside an incident, least recent first. They expire.
        self._recent: dict[Hashable, _RecentEntry] = {}
        #: The latest collection of metrics: its Unix time in nanoseconds, and the second that it is shown at.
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
        """Drops values, rows and verdicts that are over a minute old. Open incidents stay."""
        for rows in self.rows.values():
            for name, row in list(rows.items()):
                if not sum(history.forget_before(now - KEPT_S) for history in row.values()):
                    del rows[name]
        for key, entry in list(self._recent.items()):
            while entry.verdicts and entry.verdicts[0][0] < now - KEPT_S:
                entry.cost_s -= cost_s(entry.verdicts.popleft()[1])
            if not entry.verdicts:
                del self._recent[key]

    def latest(self, now: int) -> int:
        """Returns the last second whose metrics have arrived. An idle second may have none."""
        return max(self._collection[1], now - 1)

    def verdict_groups(self) -> list[VerdictGroup]:
        """Returns the open incidents and recent verdicts, in the order in which they are shown."""
        groups = VerdictGroups()
        recent = [verdict for entry in self._recent.values() for _, verdict in entry.verdicts]
        for verdicts in (*self._open.values(), recent):
            for verdict in verdicts:
                groups.add(verdict)
        return groups.in_order()

    def _add_verdict(self, verdict: Verdict, now: int) -> None:
        if verdict.incident_id and verdict.incident_state != "closed":
            self._open.setdefault(verdict.incident_id, []).append(verdict)
            return
        self._open.pop(verdict.incident_id or "", None)
        key = group_key(verdict)
        entry = self._recent.pop(key, None) or _RecentEntry(deque(maxlen=_KEPT_REPEATS))
        entry.verdicts.append((now, verdict))
        entry.cost_s += cost_s(verdict)
        self._recent[key] = entry
        if len(self._recent) > KEPT_VERDICTS:
            del self._recent[min(self._recent, key=lambda key: self._recent[key].worth())]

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
            if column.accepts(point):
                rows, name = self.rows[panel], panel.row_name(point)
                if not name or (name not in rows and len(rows) >= KEPT_ROWS):
                    name = OTHERS
                row = rows.setdefault(name, {})
                if column not in row:
                    row[column] = CellHistory(column)
                row[column].add(point, now)
