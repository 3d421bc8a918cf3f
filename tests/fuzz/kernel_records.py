"""The target for what the kernel hands over: notices, totals and spans, through to verdicts and OTLP.

Every probe's maps are made, but no program is loaded and no other process is looked at.
"""

import contextlib
import ctypes
import functools
import os
from unittest import mock

from export.samples import AGENT
from fuzz.draw import Draw
from lab import holdings

from otel_lens import config
from otel_lens.export import otlp_json, otlp_proto
from otel_lens.export.encoding import CUMULATIVE, Packer
from otel_lens.export.metrics import Metrics
from otel_lens.export.verdict_span import to_span
from otel_lens.loader import Kernel
from otel_lens.model import Owner
from otel_lens.sensor.catalog import PROBES
from otel_lens.sensor.discovery import Discovery
from otel_lens.sensor.probe import BpfProbe
from otel_lens.sensor.scope import Targets
from otel_lens.sensor.sensor import Sensor
from otel_lens.verdicts.judge import Judge

_NO_SUCH_PID = 2**22 + 1
#: The kernel's own clock and sums, which no record can steer. They stay in their ranges.
_MEASURED = ("start", "end", "started", "ended", "count", "busy_ns", "queue_ns", "longest_ns")


class Records:
    """Takes records as if from the kernel. Called with a fuzzer's bytes, it makes a tick's worth of them."""

    def __init__(self, sensor):
        self._sensor, self._kernel = sensor, sensor.shared.kernel
        probes = [probe for probe in sensor.probes if isinstance(probe, BpfProbe)]
        self._kinds = {kind.name: (probe, kind) for probe in probes for kind in probe.event_kinds()}
        self._waiting = {"notices": [], "totals": [], "spans": []}
        self._kernel.barrier.wait = lambda: None
        self._kernel.notices.take = functools.partial(self._take, "notices")
        for table in ("totals", "spans"):
            self._kernel.maps[table].take = functools.partial(self._take, table)

    def __call__(self, data):
        draw, readers = Draw(data), self._sensor.shared.notices._readers
        for waiting in self._waiting.values():
            waiting.clear()
        while draw:
            if (table := draw.one_of(self._waiting)) == "notices":
                number = draw.one_of(readers)
                notice = bytes(_filled(draw, readers[number][0]))
                self._waiting[table].append(number.to_bytes(4, "little") + notice[4:])
            else:
                self.add(table, draw.one_of(self._kinds), draw)
        self.tick()

    def add(self, table, event, draw, **fields):
        """Returns the entry's series and sums. `fields` are set in its detail."""
        (probe, kind), layouts = self._kinds[event], self._kernel.maps[table]
        named = probe.object.layouts.named
        key, sums, detail = (_filled(draw, one) for one in (layouts.Key, layouts.Value, named(kind.detail)))
        for name, value in fields.items():
            setattr(detail, name, value)
        series = getattr(key, "series", key)
        series.kind, sums.count = named(f"{probe.name}_events")[kind.number], sums.count or 1
        ctypes.memmove(series.detail, bytes(detail), ctypes.sizeof(detail))
        self._waiting[table].append((key, sums))
        return series, sums

    def tick(self):
        """Returns the batch and its verdicts, once they have been encoded."""
        written = self._kernel.state.written[self._kernel.state.epoch]
        written[:] = [True] * len(written)
        batch = self._sensor.read()
        batch.duration_ns = 10**10  # past every rule's hold
        judge, metrics = Judge(self._sensor.shared.settings, Owner(AGENT), whole_life=True), Metrics(AGENT)
        verdicts = judge.observe(batch) + judge.finish()
        metrics.add_batch(batch)
        points = metrics.collect(batch.end_ns)[1]
        spans = [*((span, None) for span in batch.intervals), *map(to_span, verdicts)]
        for encoding in (otlp_proto, otlp_json):
            packer = Packer(encoding, {}, CUMULATIVE, None)
            assert sum(request.items for request in packer.spans(spans)) == len(spans)
            assert sum(request.items for request in packer.points(points)) == len(points)
        return batch, verdicts

    def _take(self, table, _wanted=None):
        taken, self._waiting[table] = self._waiting[table], []
        return taken


@contextlib.contextmanager
def target():
    probes = [name for name in PROBES if name != "gpu"]  # which has no records
    settings = config.load(None, {}, {"probes": probes, "process.arguments": True}, config.RUN_DEFAULTS)
    programs = holdings.identifiers(os.getpid(), "prog")
    with (
        mock.patch.multiple(Kernel, load_ahead=lambda *_: None, start=lambda *_: {}, call=lambda *_: 1),
        mock.patch.object(Discovery, "later", lambda *_: None),
        contextlib.closing(Sensor(settings, Targets())) as sensor,
    ):
        assert holdings.identifiers(os.getpid(), "prog") <= programs
        yield Records(sensor)


def _filled(draw, layout, name=""):
    if issubclass(layout, ctypes.Structure):
        record = layout()
        for field, kind in layout._fields_:
            content = bytes(_filled(draw, kind, field))
            ctypes.memmove(ctypes.byref(record, getattr(layout, field).offset), content, len(content))
        return record
    if issubclass(layout, ctypes.Array):
        if ctypes.sizeof(layout._type_) == 1:
            size = ctypes.sizeof(layout)
            return layout.from_buffer_copy(draw.bytes(min(draw.below(24), size)).ljust(size, b"\0"))
        return layout(*(_filled(draw, layout._type_) for _ in range(min(layout._length_, 3))))
    if name.endswith("pid"):
        return layout(draw.one_of((os.getpid(), 0, _NO_SUCH_PID)))
    return layout(draw.whole() % 2**48 if name in _MEASURED else draw.whole())
