"""Time in interrupt handlers, on the whole host."""

import itertools
from collections.abc import Iterator
from typing import Any

from otel_lens.loader.libbpf import library
from otel_lens.model import Attributes, Batch, Tally, Totals
from otel_lens.model.text import decode
from otel_lens.semconv import irq
from otel_lens.sensor.probe import BpfProbe

_SOFT = ("HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU")


def _risen(now: Any, then: Any) -> Iterator[tuple[str, str, Any, Any]]:
    """Yields the kind, the name, and the new and old sums of each vector that has run on one CPU."""
    for name, new, old in zip(_SOFT, now.soft, then.soft, strict=True):
        if bytes(new) != bytes(old):
            yield "soft", name, new, old
    for new, old in zip(now.hard, then.hard, strict=True):
        if bytes(new.sums) != bytes(old.sums):
            name = f"{new.number - 1} {decode(new.name)}" if new.number else "(others)"
            yield "hard", name, new.sums, old.sums


class IrqProbe(BpfProbe):
    name = "irq"
    default = False

    def start(self) -> None:
        super().start()
        self._host = self.shared.owners[self.shared.owners.cgroup_ids.make(0, 0)]
        self._cpus = self._read()

    def collect(self, batch: Batch) -> None:
        before, self._cpus = self._cpus, self._read()
        for cpu, (now, then) in enumerate(zip(self._cpus, before, strict=True)):
            for kind, vector, new, old in _risen(now, then):
                attributes: Attributes = {irq.CPU: cpu, irq.KIND: kind, irq.VECTOR: vector}
                totals = Totals(new.count - old.count, busy_ns=new.ns - old.ns)
                batch.tallies.append(Tally(irq.HANDLER, self._host, attributes, totals))

    def _read(self) -> list[Any]:
        entries = map(self.shared.kernel.maps["irq_cpus"].get, range(library().libbpf_num_possible_cpus()))
        return list(itertools.takewhile(bool, entries))


PROBE = IrqProbe
