"""Which processes are virtual machines."""

from otel_lens.model.owner import Owner
from otel_lens.semconv.resource import VM_NAME

#: How QEMU's executables begin, in the 8 bytes that the kernel compares.
QEMU = ("qemu-sys", "qemu-kvm")


def is_qemu(owner: Owner) -> bool:
    return (owner.executable or "").startswith(QEMU)


def is_vm(owner: Owner) -> bool:
    return is_qemu(owner) or VM_NAME in owner.workload.resource
