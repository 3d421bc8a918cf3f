"""From NVML's samples to what the rules on heat and memory read."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.model import Owner
from otel_lens.model.gpu import GpuHealth
from otel_lens.probes.gpu.nvml import Sample
from otel_lens.semconv.gpu import REASONS

_IDLE = 0x1
#: To take this much of a GPU's memory at once is to reserve it.
_LEAP = 0.25


@dataclass(slots=True)
class Health:
    """One GPU's. It remembers for longer than the rules do, since a leak may rise once in minutes."""

    _used: int | None = None
    _celsius: int | None = None
    _rises: int = 0
    _grown: int = 0

    def of(self, sample: Sample, owners: Mapping[int, Owner]) -> GpuHealth:
        used, mask = sample.get("used"), sample.get("reasons", 0)
        step = 0 if used is None or self._used is None else used - self._used
        self._used, self._celsius = used, sample.get("celsius", self._celsius)
        if step < 0 or step > _LEAP * sample.get("size", 0):
            self._rises = self._grown = 0
        elif step:
            self._rises, self._grown = self._rises + 1, self._grown + step
        held = [(owners[pid], size or 0) for pid, size in sample.get("holders", {}).items() if pid in owners]
        return GpuHealth(
            sample["index"],
            tuple(reason for bit, reason in REASONS.items() if mask & bit),
            bool(mask & _IDLE),
            self._celsius,
            used,
            sample.get("size"),
            self._rises if step else 0,
            self._grown,
            tuple(sorted(held, key=lambda holder: -holder[1])),
        )
