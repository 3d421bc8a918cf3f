"""Sums up a job in one span."""

from collections import defaultdict
from collections.abc import Iterable

from otel_lens.model import Interval, Level, Owner, Totals, Value, Verdict
from otel_lens.model.jobs import Job
from otel_lens.model.records import Point
from otel_lens.model.verdict import SEVERITY
from otel_lens.semconv import jobs
from otel_lens.semconv.common import ERROR_TYPE, IO_DIRECTION, VERDICT_LEVEL, VERDICTS

_TOTAL = jobs.TOTAL.removesuffix("*")


class Summary:
    """A job's totals, and its worst verdict of each kind."""

    def __init__(self) -> None:
        self.lossy = False
        self._totals: defaultdict[str, int | float] = defaultdict(int)
        self._worst: dict[str, tuple[Level, str]] = {}

    def add_points(self, deltas: Iterable[Point]) -> None:
        """Adds the increases of counters and histograms to the totals."""
        for point in deltas:
            if point.metric.instrument not in ("counter", "histogram") or point.metric is VERDICTS:
                continue
            name, amount = point.metric.name.removeprefix("lens.").replace(".", "_"), point.value
            if isinstance(amount, Totals):
                self._totals[f"{name}_sum"] += amount.busy_ns / 1e9
                name, amount = f"{name}_count", amount.count
            self._totals[name] += amount
            if direction := point.attributes.get(IO_DIRECTION):
                self._totals[f"{name}_{direction}"] += amount
            if ERROR_TYPE in point.attributes:
                self._totals[f"{name}_failed"] += amount

    def add_verdict(self, verdict: Verdict, shown: Verdict | None) -> None:
        """Notes a verdict. `shown` is what the job's owner may see of it: if None, only level and kind."""
        known = self._worst.get(verdict.kind)
        if verdict.incident_state != "closed" and (not known or SEVERITY[verdict.level] > SEVERITY[known[0]]):
            line = f"{verdict.level} {verdict.kind}"
            self._worst[verdict.kind] = verdict.level, f"{line}: {shown.summary}" if shown else line

    def span(self, job: Job, now_ns: int) -> Interval:
        """Returns the `slurm job` span. It ends at `now_ns` if the job is still running."""
        worst = sorted(self._worst.values(), key=lambda one: -SEVERITY[one[0]])
        attributes: dict[str, Value] = {
            **{_TOTAL + name: amount for name, amount in sorted(self._totals.items())},
            VERDICT_LEVEL: worst[0][0] if worst else "ok",
            jobs.VERDICTS: tuple(line for _, line in worst),
            jobs.ENDED: job.end_ns is not None,
            jobs.PARTIAL: job.joined_late or job.end_ns is None or self.lossy,
        }
        end_ns = job.end_ns or now_ns
        return Interval(jobs.JOB_SPAN, Owner(job.workload), min(job.start_ns, end_ns), end_ns, attributes)
