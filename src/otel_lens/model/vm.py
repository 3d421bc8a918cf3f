"""Recognises the processes that are virtual machines."""

from otel_lens.model.owner import Owner
from otel_lens.semconv.resource import VM_NAME

#: The first 8 bytes of the names of QEMU's executables, which is as much as the BPF program compares.
QEMU = ("qemu-sys", "qemu-kvm")


def is_qemu(owner: Owner) -> bool:
    return (owner.executable or "").startswith(QEMU)


def is_vm(owner: Owner) -> bool:
    return is_qemu(owner) or VM_NAME in owner.workload.resource
