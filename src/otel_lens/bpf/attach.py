"""Attaches loaded programs. Each call returns a descriptor, and closing it detaches: nothing is pinned."""

import ctypes
import fcntl
import os
import platform
import struct
from pathlib import Path

from otel_lens.bpf.libbpf import checked, last_error, libc, library

_SOURCES = Path("/sys/bus/event_source/devices")
_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_CLOSE_ON_EXEC = 8
_SET_BPF = 0x40042408


def raw_tracepoint(program_fd: int, name: str) -> int:
    return checked(library().bpf_raw_tracepoint_open(name.encode(), program_fd))


def has_kprobes() -> bool:
    return (_SOURCES / "kprobe").exists()


def kprobe(program_fd: int, function: str, *, at_return: bool) -> int:
    return _perf_probe(program_fd, "kprobe", function, 0, at_return)


def _perf_probe(program_fd: int, source: str, target: str, offset: int, at_return: bool) -> int:
    name = ctypes.create_string_buffer(os.fsencode(target))
    kind = int((_SOURCES / source / "type").read_text())
    # perf_event_attr: type, size, config (bit 0 asks for the return), then config1 and config2.
    attributes = struct.pack("IIQ40xQQ", kind, 72, at_return, ctypes.addressof(name), offset)
    everyone, first_cpu, no_group = -1, 0, -1  # a program on a probe runs on every CPU
    call = _PERF_EVENT_OPEN[platform.machine()]
    event = int(libc.syscall(call, attributes, everyone, first_cpu, no_group, ctypes.c_ulong(_CLOSE_ON_EXEC)))
    if event < 0:
        raise last_error()
    try:
        fcntl.ioctl(event, _SET_BPF, program_fd)
    except OSError:
        os.close(event)
        raise
    return event
