"""Every metric over time, in bounded memory: slots widen as time passes, and light series are merged."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from otel_lens.model import Totals, Value
from otel_lens.model.records import Point
from otel_lens.semconv import ATTRIBUTES, Metric, gpu
from otel_lens.semconv.common import OVERFLOW

MOST_SLOTS = 120
#: Of each metric. When there are more, the lighter half is merged.
MOST_SERIES = 32
SECOND_NS = 10**9

#: They say nothing that the GPU's name does not.
_UNSAID = {gpu.ID, gpu.MODEL, gpu.VENDOR, gpu.DRIVER, gpu.TYPE}

#: The workload's name, then the values of the metric's `keys`.
Key = tuple[Value | None, ...]


@dataclass(slots=True)
class Series:
    #: By slot: what a counter gained, or the sum of a level's samples and how many they are.
    sums: dict[int, float] = field(default_factory=dict)
    samples: dict[int, float] = field(default_factory=dict)
    #: A histogram's events by slot, and all of them.
    events: dict[int, Totals] = field(default_factory=dict)
    whole: Totals = field(default_factory=Totals)
    #: Its largest point. A sum would favour old series over one that has just begun to matter.
    peak: float = 0

    def absorb(self, other: "Series", shift: int = 0) -> None:
        """`shift` is how often the slots' width has doubled since `other` was filled."""
        for mine, theirs in (self.sums, other.sums), (self.samples, other.samples):
            for slot, value in theirs.items():
                mine[slot >> shift] = mine.get(slot >> shift, 0) + value
        for slot, totals in other.events.items():
            self.add_events(slot >> shift, totals)
        self.whole.add(other.whole)
        self.peak = max(self.peak, other.peak)

    def add_events(self, slot: int, totals: Totals) -> None:
        if slot not in self.events:
            self.events[slot] = Totals()
        self.events[slot].add(totals)


def merged(parts: Iterable[Series], shift: int = 0) -> Series:
    result = Series()
    for part in parts:
        result.absorb(part, shift)
    return result


class Track:
    """One metric's series."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.keys = [key for key in metric.by if key not in _UNSAID and ATTRIBUTES[key].type != "boolean"]
        self.series: dict[Key, Series] = {}
        self.others = Series()
        self._heaviest_merged = -1.0

    def series_for(self, point: Point, size: float) -> Series:
        key = (point.workload.name, *map(point.attributes.get, self.keys))
        if OVERFLOW in point.attributes:
            return self.others
        if key not in self.series:
            if len(self.series) >= MOST_SERIES and size > self._heaviest_merged:
                for light in sorted(self.series, key=lambda key: self.series[key].peak)[: MOST_SERIES // 2]:
                    self._heaviest_merged = self.series[light].peak
                    self.others.absorb(self.series.pop(light))
            if size <= self._heaviest_merged:
                return self.others
            self.series[key] = Series()
        series = self.series[key]
        if size > series.peak:
            series.peak = size
        return series


class Timeline:
    def __init__(self) -> None:
        self.tracks: dict[str, Track] = {}
        #: Slot n begins at `origin_ns + n * slot_ns`.
        self.origin_ns = self.first_ns = self.last_ns = 0
        self.slot_ns = SECOND_NS

    def add(self, point: Point) -> None:
        metric, value, start, end = point.metric, point.value, point.start_ns, point.time_ns
        if metric.instrument not in ("counter", "histogram") or not 0 < start < end:
            start = end - 1
        if start < self.first_ns or end > self.last_ns or not self.tracks:
            self._cover(start, end)
        track = self.tracks.get(metric.name) or self.tracks.setdefault(metric.name, Track(metric))
        start, end, width = start - self.origin_ns, end - self.origin_ns, self.slot_ns
        if isinstance(value, Totals):
            series = track.series_for(point, value.busy_ns)
            series.whole.add(value)
            # These give only percentiles, so events can stand in every slot whose middle they span.
            spanned = range((start + width // 2) // width, (end + width // 2) // width)
            for slot in spanned or ((start + end) // 2 // width,):
                series.add_events(slot, value)
        elif metric.instrument == "counter":
            sums = track.series_for(point, value).sums
            for slot in range(start // width, (end - 1) // width + 1):
                overlap = min(end, (slot + 1) * width) - max(start, slot * width)
                sums[slot] = sums.get(slot, 0) + value * overlap / (end - start)
        else:
            series, slot = track.series_for(point, value), start // width
            series.sums[slot] = series.sums.get(slot, 0) + value
            series.samples[slot] = series.samples.get(slot, 0) + 1

    def slots(self) -> dict[int, tuple[int, int]]:
        """When each begins and ends. The first and last may be short."""
        origin, width = self.origin_ns, self.slot_ns
        return {
            slot: (max(origin + slot * width, self.first_ns), min(origin + (slot + 1) * width, self.last_ns))
            for slot in range((self.first_ns - origin) // width, (self.last_ns - 1 - origin) // width + 1)
        }

    def _cover(self, start: int, end: int) -> None:
        if not self.tracks:
            self.origin_ns, self.first_ns = end, start  # so that slots begin where ticks do
        self.first_ns, self.last_ns = min(self.first_ns, start), max(self.last_ns, end)
        if shift := ((self.last_ns - self.first_ns) // (self.slot_ns * MOST_SLOTS)).bit_length():
            self.slot_ns <<= shift
            for track in self.tracks.values():
                track.series = {key: merged([series], shift) for key, series in track.series.items()}
                track.others = merged([track.others], shift)
