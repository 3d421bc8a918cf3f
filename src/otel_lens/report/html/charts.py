"""A chart over time for each metric. Its instrument and unit decide how it is drawn."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_lens.lang import Translator
from otel_lens.model.text import seconds, size
from otel_lens.report.html import axes, names
from otel_lens.report.html.budgets import PARTS
from otel_lens.report.html.timeline import SECOND_NS, Key, Series, Timeline, Track, merged
from otel_lens.semconv import Metric
from otel_lens.semconv.timeline import PART

COLOURS = 8
LATENCY_SERIES = 4

#: A level's line is broken where samples pause for longer than this, and than is usual for them.
_PAUSE_NS = 15 * SECOND_NS
_SHORTEST_S = 1e-7

#: A caption, the ticks, and each series' path and figure.
_Drawing = tuple[str, list[axes.Tick], list[tuple[str, str]]]


class Line(NamedTuple):
    label: str
    colour: str
    #: An SVG path in a box of 100 by 100.
    path: str
    figure: str


class Chart(NamedTuple):
    metric: Metric
    title: str
    subject: str
    caption: str
    filled: bool
    lines: list[Line]
    ticks: list[axes.Tick]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else f"{value:.1g}"


def _percent(share: float) -> str:
    return f"{_number(100 * share)}%"


def _writer(metric: Metric) -> axes.Write:
    if metric.unit == "1" or metric.unit.startswith("{"):
        return _percent if metric.name.endswith("utilization") else _number
    known: dict[str, axes.Write] = {
        "s": seconds,
        "By": size,
        "Cel": "{:.0f} °C".format,
        "Hz": lambda hertz: f"{hertz / 1e9:.2g} GHz",
    }
    return known.get(metric.unit, lambda value: f"{_number(value)} {metric.unit}")


def heaviest(track: Track, series: dict[Key, Series], most: int) -> tuple[list[Key], Series]:
    """The series to show, and the rest as one. Together they are `most` at most."""
    weights = {
        key: one.whole.busy_ns + one.whole.count + sum(one.sums.values()) for key, one in series.items()
    }
    keys = sorted((key for key in series if weights[key] > 0), key=lambda key: -weights[key])
    shown = keys[: most - (len(keys) > most or is_used(track.others))]
    return shown, merged([track.others, *(series[key] for key in keys[len(shown) :])])


def is_used(series: Series) -> bool:
    return bool(series.whole.count or any(series.sums.values()))


def _coarsened(track: Track) -> dict[Key, Series]:
    """A counter's series, told apart by fewer attributes until each can have a colour."""
    length = len(track.keys) + 1
    while length > 1 and len({key[:length] for key in track.series}) > COLOURS and PART not in track.keys:
        length -= 1
    groups: defaultdict[Key, Series] = defaultdict(Series)
    for key, series in track.series.items():
        groups[key[:length]].absorb(series)
    return groups


class Charts:
    def __init__(self, timeline: Timeline, _: Translator) -> None:
        self._ = _
        self._timeline = timeline
        self._slots = timeline.slots()
        self._colours: dict[str, str] = {}
        self.clock = axes.clock(timeline.first_ns, timeline.last_ns)

    def __iter__(self) -> Iterator[Chart]:
        for track in sorted(self._timeline.tracks.values(), key=lambda track: names.place(track.metric)):
            metric = track.metric
            series = _coarsened(track) if metric.instrument == "counter" else track.series
            keys, others = heaviest(
                track, series, LATENCY_SERIES if metric.instrument == "histogram" else COLOURS
            )
            subject, labels = names.labels(track, keys, whole=is_used(others))
            drawn, colours = [series[key] for key in keys], self._colours_for(labels)
            if PART in track.keys and len({key[0] for key in keys}) == 1:  # as in the budgets' bars
                parts = [str(key[-1]) if key[-1] in PARTS else "other" for key in keys]
                subject, labels, colours = str(keys[0][0]), [self._(PARTS[part]) for part in parts], parts
            if is_used(others):
                labels, colours, drawn = [*labels, self._(names.OTHERS)], [*colours, "rest"], [*drawn, others]
            if drawn:
                draw = {"counter": self._rates, "histogram": self._latencies}.get(metric.instrument)
                caption, ticks, shapes = (draw or self._levels)(metric, drawn)
                lines = [
                    Line(label, colour, *shape)
                    for label, colour, shape in zip(labels, colours, shapes, strict=True)
                ]
                filled = metric.instrument == "counter"
                yield Chart(metric, names.title(metric, self._), subject, caption, filled, lines, ticks)

    def _colours_for(self, labels: list[str]) -> list[str]:
        """A workload or a GPU keeps its colour from chart to chart, where it can."""
        owners = [label.partition(names.SEPARATOR)[0] for label in labels]
        chosen: list[str | None] = []
        for owner in owners:
            chosen.append(None if self._colours.get(owner) in chosen else self._colours.get(owner))
        free = (colour for n in range(COLOURS) if (colour := f"c{n}") not in chosen)
        colours = [colour or next(free) for colour in chosen]
        for owner, colour in zip(owners, colours, strict=True):
            self._colours.setdefault(owner, colour)
        return colours

    def _rates(self, metric: Metric, drawn: list[Series]) -> _Drawing:
        """Stacked steps. Each is drawn from the top of the one below."""
        _, write = self._, _writer(metric)
        tops = [[0.0] * len(self._slots)]
        for series in drawn:
            rates = (
                series.sums.get(n, 0) * SECOND_NS / (end - start) for n, (start, end) in self._slots.items()
            )
            tops.append([below + rate for below, rate in zip(tops[-1], rates, strict=True)])
        if metric.unit == "s":
            caption, scale = _("100% is one thread's whole time"), axes.linear(max(tops[-1]), _percent)
        else:
            caption, scale = _("Per second"), axes.linear(max(tops[-1]), write, binary=metric.unit == "By")
        x, y, shapes = self.clock.position, scale.position, []
        for series, (below, above) in zip(drawn, itertools.pairwise(tops), strict=True):
            path = "".join(
                f"M{x(start):.2f} {y(low):.2f}V{y(high):.2f}H{x(end):.2f}V{y(low):.2f}Z"
                for (start, end), low, high in zip(self._slots.values(), below, above, strict=True)
                if high > low
            )
            shapes.append((path, _("{amount} in all", amount=write(sum(series.sums.values())))))
        return caption, scale.ticks, shapes

    def _latencies(self, metric: Metric, drawn: list[Series]) -> _Drawing:
        values = [
            {slot: max(totals.percentile(99) / SECOND_NS, _SHORTEST_S) for slot, totals in one.events.items()}
            for one in drawn
        ]
        every = [value for own in values for value in own.values()]
        scale = axes.logarithmic(min(every), max(every))
        shapes = [
            (self._path(own, scale, 0), self._("up to {amount}", amount=seconds(max(own.values()))))
            for own in values
        ]
        return self._("The slowest 1% take this long or more"), scale.ticks, shapes

    def _levels(self, metric: Metric, drawn: list[Series]) -> _Drawing:
        write = _writer(metric)
        values = [{slot: total / one.samples[slot] for slot, total in one.sums.items()} for one in drawn]
        highest = 1 if write is _percent else max(max(own.values()) for own in values)
        scale, shapes = axes.linear(highest, write, binary=metric.unit == "By"), []
        for own in values:
            usual = statistics.median([b - a for a, b in itertools.pairwise(sorted(own))] or [1])
            path = self._path(own, scale, max(3 * usual, _PAUSE_NS / self._timeline.slot_ns))
            shapes.append((path, self._("up to {amount}", amount=write(max(own.values())))))
        return "", scale.ticks, shapes

    def _path(self, values: dict[int, float], scale: axes.Scale, widest_gap: float) -> str:
        """Steps, so that a value with no neighbour is a dash as wide as its slot."""
        x, path, last = self.clock.position, "", None
        for slot in sorted(values.keys() & self._slots.keys()):
            (start, end), y = self._slots[slot], scale.position(values[slot])
            joined = last is not None and slot - last <= widest_gap
            path += f"H{x(start):.2f}V{y:.2f}" if joined else f"M{x(start):.2f} {y:.2f}"
            path += f"H{x(end):.2f}"
            last = slot
        return path
