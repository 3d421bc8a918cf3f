"""Empties the kernel's shared tables of totals and spans into a batch."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from otel_lens.loader.objects import CORE
from otel_lens.model import Attributes, Batch, Drop, Interval, SpanRef, Tally, Totals
from otel_lens.model.guard import Part
from otel_lens.semconv import common
from otel_lens.sensor.clock import boot_ns, boot_to_unix_ns
from otel_lens.sensor.nesting import Nesting
from otel_lens.sensor.probe import BpfProbe, EventKind, Probe, Shared


@dataclass(frozen=True)
class _RegisteredKind:
    """A kind of event, with the ctypes classes of its detail and its note, and its probe."""

    kind: EventKind
    detail: Any
    note: Any
    probe: int
    part: Part


def _error_name(kind: EventKind, error: int) -> str | None:
    """Returns the `error.type` of an error number, or None if the probe has no name for it."""
    try:
        return kind.error_name(error)
    except (LookupError, ValueError):
        return None


class Tables:
    """Reads the tables that all probes write to.

    Every key holds an epoch, 0 or 1. `drain` switches the probes to the other epoch, waits for running
    programs to return, and then takes the old epoch's entries, so no write races with a read.
    """

    def __init__(self, shared: Shared) -> None:
        kernel, settings = shared.kernel, shared.settings
        self._kernel, self._owners, self._notices, self._settings = (
            kernel,
            shared.owners,
            shared.notices,
            settings,
        )
        self._guard = shared.guard
        self._probes: list[Probe] = []
        self._state = kernel.state
        self._state.level = kernel.core.layouts.named("lens_level")[
            f"LEVEL_{settings['spans.level'].upper()}"
        ]
        self.begin()
        self._reasons = kernel.core.layouts.named("lens_drop")
        self._keeping_totals = kernel.core.layouts.constant("DROPS_KEEPING_TOTALS")
        self._kinds: dict[int, _RegisteredKind] = {}
        self._probe_names = {kernel.core.number: "agent"}
        self._drops = type(self._state.drops)()
        self._missed: dict[str, int] = {}
        self._describe = functools.lru_cache(maxsize=2048)(self._description)
        self.nesting = Nesting(kernel)
        #: How many workloads used their whole allowance of spans in the last tick.
        self.at_allowance = 0

    def register(self, probe: Probe) -> None:
        """Adds a probe that has started, and its kinds of event."""
        self._probes.append(probe)
        if not isinstance(probe, BpfProbe):
            return
        named = probe.object.layouts.named
        number = probe.object.number
        self._probe_names[number] = probe.name
        self.tune()
        for kind in probe.event_kinds():
            layouts = named(kind.detail), kind.note and named(kind.note[0])
            known = _RegisteredKind(kind, *layouts, number, Part.of_probe(probe.name))
            self._kinds[named(f"{probe.name}_events")[kind.number]] = known

    def tune(self) -> None:
        """Copies each probe's `slow` setting to the kernel."""
        for number, name in self._probe_names.items():
            self._state.slow_ns[number] = self._settings.get(f"{name}.slow", 2**63)

    def begin(self) -> None:
        """Starts the first batch now. Counting the time that probes took to load would lower its rates."""
        self._state.epoch_began = boot_ns()

    def drain(self) -> Batch:
        """Returns a batch with the totals, spans and drops since the last call."""
        state, now, offset = self._state, boot_ns(), boot_to_unix_ns()
        batch = Batch(now + offset, now - state.epoch_began, to_unix_ns=offset)
        epoch, written = state.epoch, state.written[state.epoch]
        state.epoch_began = now
        if written:
            state.epoch = 1 - epoch
            self._kernel.barrier.wait()
            state.written[epoch] = False
        self._notices.read()
        for probe in self._probes:
            self._guard.run(Part.of_probe(probe.name), probe.prepare)
        self.at_allowance = 0
        if written:
            self._take_totals(batch, epoch)
            self._take_spans(batch, epoch, offset)
            self._count_missed(batch)
        self._count_drops(batch)
        return batch

    def _description(self, number: int, error: int, detail: bytes) -> tuple[str, Attributes] | None:
        """Returns an event's span name and attributes, or None if it holds a number that has no name."""
        known = self._kinds[number]
        try:
            name, attributes = known.kind.describe(known.detail.from_buffer_copy(detail))
            failure = {common.ERROR_TYPE: known.kind.error_name(error)} if error else {}
        except (LookupError, ValueError):
            return None
        return name, {**attributes, **failure}

    def _running_kind(self, number: int) -> _RegisteredKind | None:
        """Returns a kind of event, or None if its probe is off. Such a probe's hooks may still record."""
        known = self._kinds.get(number)
        return known if known and known.part not in self._guard.off else None

    def _take_totals(self, batch: Batch, epoch: int) -> None:
        run = self._guard.run
        for table in ("totals", "overflow"):
            for series, sums in self._kernel.maps[table].take(lambda series: series.epoch == epoch):
                if not (known := self._running_kind(series.kind)):
                    continue
                description = None
                if table == "totals":
                    description = run(
                        known.part, self._describe, series.kind, series.error, bytes(series.detail)
                    )
                    if not description:
                        batch.drops.append(Drop(known.part.name, "record_malformed", sums.count))
                attributes = description[1] if description else self._overflow_attributes(known, series.error)
                totals = Totals(
                    sums.count, sums.size, sums.busy_ns, sums.queue_ns, sums.longest_ns, sums.buckets[:]
                )
                batch.tallies.append(Tally(known.kind.name, self._owners[series.owner], attributes, totals))

    def _overflow_attributes(self, known: _RegisteredKind, error: int) -> Attributes:
        """Returns the attributes of an overflow series, in which a failure is still a failure."""
        if not error:
            return {common.OVERFLOW: True}
        name = self._guard.run(known.part, _error_name, known.kind, error)
        return {common.OVERFLOW: True, common.ERROR_TYPE: name or "_OTHER"}

    def _take_spans(self, batch: Batch, epoch: int, offset: int) -> None:
        spent = self._state.spent[epoch]
        self.at_allowance = sum(count >= self._state.allowance for count in spent[:] if count)
        ctypes.memset(spent, 0, ctypes.sizeof(spent))
        every_event, slow_ns = self._settings["spans.level"] == "all", self._state.slow_ns[:]
        run = self._guard.run

        for key, span in self._kernel.maps["spans"].take(lambda key: key.series.epoch == epoch):
            series, origin = key.series, key.origin
            if not (known := self._running_kind(series.kind)):
                continue
            owner = self._owners[series.owner]
            parent = owner.traceparent if origin.traced else None
            if origin.parent.span_id:
                identifiers = bytes(origin.parent)
                parent = SpanRef(identifiers[:16], identifiers[16:])
            if not (parent or every_event or series.error or span.longest_ns > slow_ns[known.probe]):
                continue  # the kernel does not check that a TRACEPARENT is well formed
            description = run(known.part, self._describe, series.kind, series.error, bytes(series.detail))
            if not description:
                continue  # its events are counted with the totals
            name, described = description
            attributes = {**described, common.COUNT: span.count, common.BUSY_TIME: span.busy_ns / 1e9}
            if owner.pid:
                attributes[common.TID] = origin.tid
            if known.kind.note:
                attributes |= (
                    run(known.part, known.kind.note[1], owner, known.note.from_buffer(key.note)) or {}
                )
            if known.kind.size:
                attributes[known.kind.size] = span.size
            if known.kind.queue_time:
                attributes[known.kind.queue_time] = span.queue_ns / 1e9
            start, end = span.start + offset, span.end + offset
            interval = Interval(name, owner, start, end, attributes, parent, known.kind.name, span.longest_ns)
            batch.intervals.append(interval)
            if key.mark or origin.inside:
                self.nesting.note(interval, key, span, always_span=bool(parent) or every_event)

    def _count_drops(self, batch: Batch) -> None:
        if bytes(self._state.drops) == bytes(self._drops):
            return
        before, self._drops = self._drops, type(self._drops).from_buffer_copy(self._state.drops)
        for number, probe in self._probe_names.items():
            for reason in () if Part.of_probe(probe) in self._guard.off else self._reasons:
                if count := self._drops[number][reason] - before[number][reason]:
                    name = reason.name.removeprefix("DROP_").lower()
                    batch.drops.append(Drop(probe, name, count, lossy=not self._keeping_totals >> reason & 1))

    def _count_missed(self, batch: Batch) -> None:
        before, self._missed = self._missed, self._kernel.missed()
        for probe, total in self._missed.items():
            if count := total - before.get(probe, 0):
                batch.drops.append(Drop("agent" if probe == CORE else probe, "hook_busy", count))
