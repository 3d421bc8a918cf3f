"""What the `vm` probe tells its rules."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.signals.process.facts import Exit


@dataclass(frozen=True, slots=True)
class VmEnd:
    """The end of a VM's QEMU process."""

    exit: Exit
    #: Nanoseconds that the VM lost in its last minute: to `cpu_wait`, `reclaim`, `major_faults` and `disk`.
    stalls: Mapping[str, int]
