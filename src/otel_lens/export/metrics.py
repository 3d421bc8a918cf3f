"""Sums batches into a bounded set of metric series, as `semconv.METRICS` declares them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from otel_lens.model import Attributes, Batch, Interval, Totals, Value, Workload
from otel_lens.model.records import Exemplar, Point
from otel_lens.semconv import METRICS, Metric
from otel_lens.semconv.common import BOUNDS_NS, OVERFLOW

#: Past any of these three limits, new data goes to an overflow series.
WORKLOADS = 1000
SERIES = 8000
SERIES_OF_ONE_METRIC = 200
#: A series that is not added to for this long is removed.
IDLE_NS = 600 * 10**9

Amount = int | float | Totals
#: The values of a metric's `by`, or None for the overflow series.
_Key = tuple[Value | None, ...] | None

_MEASURES: dict[str, Callable[[Totals], Amount]] = {
    "count": lambda totals: totals.count,
    "size": lambda totals: totals.size,
    "busy_time": lambda totals: totals.busy_ns / 1e9,
    "queue_time": lambda totals: totals.queue_ns / 1e9,
    "duration": lambda t: Totals(t.count, 0, t.busy_ns, 0, t.longest_ns, t.buckets),
}


def _plus(mine: Amount | None, more: Amount) -> Amount:
    """Returns the sum. A `Totals` in `mine` is added to in place; `more` is never kept or changed."""
    if isinstance(more, Totals):
        mine = mine if isinstance(mine, Totals) else Totals()
        mine.add(more)
        return mine
    return mine + more if isinstance(mine, int | float) else more


@dataclass(slots=True)
class _SeriesState:
    attributes: Attributes
    start_ns: int
    touched_ns: int = 0
    #: `total` is the amount up to the last collection, and `fresh` the amount since.
    total: Amount | None = None
    fresh: Amount | None = None
    #: By bucket.
    exemplars: dict[int, Exemplar] = field(default_factory=dict)


@dataclass(slots=True)
class _Resource:
    workload: Workload
    metrics: dict[str, tuple[Metric, dict[_Key, _SeriesState]]] = field(default_factory=dict)
    retired: bool = False


class Metrics:
    """The series of all workloads. Callers add to them, and `collect` them once an export interval."""

    def __init__(self, agent: Workload) -> None:
        self._agent = agent
        self._resources: dict[str, _Resource] = {}
        self._series_count = 0
        #: The sum of the batches' durations: a clock that never steps.
        self._age_ns = 0
        self._collected_ns = 0
        self._fed_by: defaultdict[str | None, list[Metric]] = defaultdict(list)
        for metric in METRICS.values():
            if metric.event:
                self._fed_by[metric.event].append(metric)

    def add_batch(self, batch: Batch) -> None:
        """Adds each tally to the metrics that its event feeds, and each reading to its own metric."""
        self._age_ns += batch.duration_ns
        self._collected_ns = self._collected_ns or batch.end_ns - batch.duration_ns
        for tally in batch.tallies:
            for metric in self._fed_by[tally.event]:
                if all(key in tally.attributes for key in metric.requires):
                    amount = _MEASURES[metric.measure](tally.totals)
                    self.add(metric, tally.owner.workload, tally.attributes, amount)
        for reading in batch.readings:
            self.add(reading.metric, reading.workload, reading.attributes, reading.value)

    def add(self, metric: Metric, workload: Workload, attributes: Attributes, amount: Amount) -> None:
        """Adds an amount to a series. A gauge keeps the last, and an up-down counter the last batch's sum."""
        series = self._series(metric, workload, attributes)
        if metric.instrument == "gauge" or (
            metric.instrument == "updowncounter" and series.touched_ns != self._age_ns
        ):
            series.fresh = None
        series.fresh = _plus(series.fresh, amount)
        series.touched_ns = self._age_ns

    def add_exemplars(self, intervals: Iterable[Interval]) -> None:
        """Keeps the longest event of each bucket, in the series that the span's attributes select."""
        for interval in intervals:
            resource = self._resources.get(interval.owner.workload.instance_id)
            for metric in self._fed_by[interval.event]:
                if metric.instrument != "histogram" or not resource or metric.name not in resource.metrics:
                    continue
                known = resource.metrics[metric.name][1]
                if series := known.get(tuple(map(interval.attributes.get, metric.by))) or known.get(None):
                    bucket = bisect_left(BOUNDS_NS, interval.longest_ns)
                    kept = series.exemplars.get(bucket)
                    if not kept or kept.duration_ns < interval.longest_ns:
                        series.exemplars[bucket] = Exemplar(
                            interval.longest_ns, interval.end_ns, interval.ref
                        )

    def retire(self, is_over: Callable[[Workload], bool]) -> None:
        """Ends finished workloads' series at the next collection, unless they are added to first."""
        for resource in self._resources.values():
            resource.retired = resource.retired or is_over(resource.workload)

    def collect(self, now_ns: int) -> tuple[list[Point], list[Point]]:
        """Returns the points in two forms: as deltas since the last collection, and as running totals.

        The next collection changes the histograms among the running totals in place.
        """
        since_ns = min(self._collected_ns, now_ns - 1)
        deltas, totals = [], []
        for resource in self._resources.values():
            for metric, known in resource.metrics.values():
                sums = metric.instrument in ("counter", "histogram")
                for series in known.values():
                    if series.start_ns >= now_ns:  # The clock was set back: begin again.
                        series.start_ns, series.total = since_ns, None
                    exemplars = tuple(series.exemplars.values())
                    point = Point(
                        metric, resource.workload, series.attributes, series.start_ns, now_ns, 0, exemplars
                    )
                    if series.fresh is not None:
                        deltas.append(
                            replace(point, start_ns=since_ns if sums else series.start_ns, value=series.fresh)
                        )
                        series.total = _plus(series.total if sums else None, series.fresh)
                    if series.total is not None and (sums or series.fresh is not None):
                        point.value = series.total
                        totals.append(point)
                    series.fresh = None
                    series.exemplars.clear()
        self._collected_ns = now_ns
        self._expire()
        return deltas, totals

    def _expire(self) -> None:
        """Removes the series that are idle or retired, and the workloads that have none left."""
        for instance_id, resource in list(self._resources.items()):
            idle_ns = -1 if resource.retired else IDLE_NS
            for _, known in resource.metrics.values():
                for key in [k for k, series in known.items() if self._age_ns - series.touched_ns > idle_ns]:
                    del known[key]
                    self._series_count -= 1
            if not any(known for _, known in resource.metrics.values()):
                del self._resources[instance_id]

    def _series(self, metric: Metric, workload: Workload, attributes: Attributes) -> _SeriesState:
        """Returns the series for these attributes, made if need be, or the overflow series at a limit."""
        key: _Key = tuple(map(attributes.get, metric.by))
        resource = self._resources.get(workload.instance_id)
        if not resource:
            if len(self._resources) >= WORKLOADS and workload != self._agent:
                workload, key = self._agent, None
            resource = self._resources.setdefault(workload.instance_id, _Resource(workload))
        resource.workload, resource.retired = workload, False
        _, known = resource.metrics.setdefault(metric.name, (metric, {}))
        if key not in known:
            host_is_full = self._series_count >= SERIES and workload != self._agent
            if host_is_full or len(known) >= SERIES_OF_ONE_METRIC:
                key = None
        if key not in known:
            chosen = {name: attributes[name] for name in metric.by if name in attributes}
            known[key] = _SeriesState({OVERFLOW: True} if key is None else chosen, self._collected_ns)
            self._series_count += 1
        return known[key]
