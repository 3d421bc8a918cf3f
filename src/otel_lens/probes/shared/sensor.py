"""The probes together: attached, scoped, and read a batch at a time."""

import contextlib
from collections import Counter

from otel_lens.bpf import Kernel
from otel_lens.bpf.libbpf import libc
from otel_lens.model import Batch, Drop, LensError
from otel_lens.model.settings import Settings
from otel_lens.probes import PROBES
from otel_lens.probes.shared.budget import Budget
from otel_lens.probes.shared.owners import Owners
from otel_lens.probes.shared.probe import Probe
from otel_lens.probes.shared.scope import Scope, Targets
from otel_lens.probes.shared.tables import Tables
from otel_lens.semconv.common import COUNT


class Sensor:
    """A probe that was named must load. The errors of the others are in `failures`."""

    def __init__(self, settings: Settings, targets: Targets) -> None:
        self._kernel = Kernel(settings["loader"])
        self.probes: list[Probe] = []
        self.failures: dict[str, LensError] = {}
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self.scope = Scope(self._kernel, targets)
            self._owners = Owners(self._kernel)
            self._tables = Tables(self._kernel, self._owners, settings)
            for name, required in settings["probes"].items():
                try:
                    self.probes.append(PROBES[name](self._kernel, settings))
                    self._tables.register(self.probes[-1])
                except LensError as error:
                    if required:
                        raise
                    self.failures[name] = error
            on_error.pop_all()
        self._budget = Budget(settings["spans.per_second"])
        self._kernel.state.allowance = self._budget.allowance(0)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)  # loading leaves megabytes of the kernel's BTF on the heap
        self.scope.begin()

    def close(self) -> None:
        self._kernel.close()

    def fileno(self) -> int:
        """Signals, by edge, when `serve` cannot wait for the next `read`."""
        return self._kernel.maps["notices"].fd

    def serve(self) -> None:
        self._owners.read_notices()

    def read(self) -> Batch:
        batch = self._tables.drain()
        for probe in self.probes:
            probe.collect(batch)
        self._owners.forget_departed()

        batch.intervals, dropped = self._budget.choose(batch.intervals, batch.duration_ns / 1e9)
        self._kernel.state.allowance = self._budget.allowance(self._tables.hungry)
        over_budget: Counter[str] = Counter()
        for interval in dropped:
            over_budget[(interval.signal or "agent").partition(".")[0]] += int(
                str(interval.attributes.get(COUNT, 1))
            )
        batch.drops += [
            Drop(probe, "span_budget", count, lossy=False) for probe, count in over_budget.items()
        ]
        batch.drops += [
            Drop("agent", reason, count, lossy=False) for reason, count in self._owners.problems.items()
        ]
        self._owners.problems.clear()
        return batch
