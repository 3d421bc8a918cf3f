"""Finds out whether this kernel's uprobes work, by trying one on a file of our own."""

import contextlib
import os
import platform
import struct

from otel_lens.loader import attach, host
from otel_lens.model import LensError
from otel_lens.workload import memfd

_RETURN = {"x86_64": b"\x90\xc3", "aarch64": struct.pack("<I", 0xD65F03C0)}


def require_uprobes() -> None:
    """Raises LensError if uprobes cannot be attached."""
    try:
        if not attach.has_uprobe_multi():
            _try_perf_event()
    except attach.PerfDenied as error:
        raise host.refusal("a uprobe", error) from None
    except OSError as error:
        raise LensError(
            f"The kernel refused a uprobe ({error.strerror})", "Use a kernel with CONFIG_UPROBE_EVENTS"
        ) from None


def _try_perf_event() -> None:
    with contextlib.ExitStack() as held:
        code = held.enter_context(open(memfd.create("function"), "wb", buffering=0))
        code.write(_RETURN[platform.machine()])
        program = attach.load_program(attach.KPROBE_PROGRAM, "trial", struct.pack("B7xB7x", 0xB7, 0x95), 2)
        held.callback(os.close, program)
        os.close(attach.uprobe(program, f"/proc/self/fd/{code.fileno()}", 0))
