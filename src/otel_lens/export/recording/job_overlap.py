"""Finds what a job's recording and its node's both hold, where their points and spans are not the same ones.

The two collect points at different times. The job's are counted, since they span exactly the job. Of a
verdict the node's is counted, since it hides no name, so jobs' recordings are to be read last.
"""

from collections import defaultdict
from collections.abc import Iterable

from otel_lens.export.recording.memory import Memory
from otel_lens.model import Verdict
from otel_lens.model.records import Point, Record

#: A workload's id and a metric's name.
_Key = tuple[str, str]


class JobOverlap:
    """Is shown each job's recording with `note_job`, and then says which records of all files count."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._periods: defaultdict[_Key, list[tuple[int, int]]] = defaultdict(list)

    def note_job(self, records: Iterable[Record]) -> None:
        """Notes the periods that one job's recording has points for."""
        periods: dict[_Key, tuple[int, int]] = {}
        for point in records:
            if isinstance(point, Point):
                key = point.workload.instance_id, point.metric.name
                since_ns, until_ns = periods.get(key, (point.start_ns, point.time_ns))
                periods[key] = min(since_ns, point.start_ns), max(until_ns, point.time_ns)
        for key, period in periods.items():
            self._periods[key].append(period)

    def counts(self, record: Record, *, of_job: bool) -> bool:
        """Returns whether a record, from a job's recording or another, is the one of the two that counts."""
        if isinstance(record, Verdict):
            owner = record.owner
            same = owner.workload.instance_id, owner.pid, record.kind, record.incident_id, record.parent
            if of_job:
                return not self._memory.has(record.time_ns, same)
            self._memory.is_new(record.time_ns, same)
        elif isinstance(record, Point) and not of_job:
            sums = record.metric.instrument in ("counter", "histogram")
            start_ns = record.start_ns if sums else record.time_ns - 1
            periods = self._periods.get((record.workload.instance_id, record.metric.name), ())
            return not any(since < record.time_ns and start_ns < until for since, until in periods)
        return True
