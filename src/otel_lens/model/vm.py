"""What the `vm` probe knows."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_lens.model.owner import Owner
from otel_lens.model.process import Exit

#: How QEMU's executables begin, in the 8 bytes that the kernel compares.
QEMU = ("qemu-sys", "qemu-kvm")


def is_qemu(owner: Owner) -> bool:
    return (owner.executable or "").startswith(QEMU)


@dataclass(frozen=True, slots=True)
class VmEnd:
    exit: Exit
    #: Nanoseconds that the VM lost in its last minute: to `cpu_wait`, `reclaim`, `major_faults` and `disk`.
    stalls: Mapping[str, int]
