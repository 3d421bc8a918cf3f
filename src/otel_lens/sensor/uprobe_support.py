"""Finds out whether this kernel's uprobes work and are safe, by trying them on a file of our own."""

import contextlib
import functools
import logging
import os
import platform
import struct
import subprocess
import sys
from collections.abc import Iterator

from otel_lens.loader import attach, host
from otel_lens.model import LensError
from otel_lens.workload import memfd

log = logging.getLogger(__name__)

_RETURN = {"x86_64": b"\x90\xc3", "aarch64": struct.pack("<I", 0xD65F03C0)}
#: Calls the file's code under a seccomp filter that kills for `uretprobe` and `uprobe`, calls 335 and 336.
_CONFINED = """
import ctypes, struct, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.CFUNCTYPE(None)
function = libc.mmap(None, 4096, 5, 2, int(sys.argv[1]), None)
rules = (0x20, 0, 0, 0), (0x15, 2, 0, 335), (0x15, 1, 0, 336), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x80000000)
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc.prctl(4, None)  # no core dump
libc.prctl(38, 1, None, None, None)  # no new privileges
libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)))
function()
"""


def require_uprobes() -> None:
    """Raises LensError if uprobes cannot be attached."""
    try:
        if not attach.has_uprobe_multi():
            with _probed(at_return=False):
                pass
    except attach.PerfDenied as error:
        raise host.refusal("a uprobe", error) from None
    except OSError as error:
        raise LensError(
            f"The kernel refused a uprobe ({error.strerror})", "Use a kernel with CONFIG_UPROBE_EVENTS"
        ) from None


@functools.cache
def returns_are_safe() -> bool:
    """Returns whether return probes can be used without killing a process that has a seccomp filter.

    On x86-64, Linux 6.11 to 6.13 return from a probed function through a system call, which a container's
    filter may forbid. This tries it in a child process.
    """
    if platform.machine() != "x86_64":
        return True
    with contextlib.suppress(OSError, subprocess.SubprocessError), _probed(at_return=True) as code:
        command = [sys.executable, "-I", "-S", "-c", _CONFINED, str(code)]
        subprocess.run(command, pass_fds=[code], capture_output=True, check=True, timeout=60)
        return True
    log.warning(
        "On this kernel a return probe could kill a process under seccomp, so library calls are counted "
        "but not timed. Use Linux 6.14 or later."
    )
    return False


@contextlib.contextmanager
def _probed(*, at_return: bool) -> Iterator[int]:
    """Yields the descriptor of a file that holds an empty function, with a uprobe attached to it."""
    with contextlib.ExitStack() as held:
        code = held.enter_context(open(memfd.create("function"), "wb", buffering=0))
        code.write(_RETURN[platform.machine()])
        path, multi = f"/proc/self/fd/{code.fileno()}", attach.has_uprobe_multi()
        return_zero = struct.pack("B7xB7x", 0xB7, 0x95)
        program = attach.load_program(
            attach.KPROBE_PROGRAM, "trial", return_zero, 2, attach.UPROBE_MULTI * multi
        )
        held.callback(os.close, program)
        if multi:
            held.callback(os.close, attach.uprobe_multi(program, path, [0], at_return=at_return))
        else:
            held.callback(os.close, attach.uprobe(program, path, 0, at_return=at_return))
        yield code.fileno()
