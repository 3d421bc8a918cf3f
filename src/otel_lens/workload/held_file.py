"""Refers to a workload's file without ever waiting for its file system, which may have stopped answering."""

import contextlib
import ctypes
import functools
import os
import platform
import struct
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, TypeVar

from otel_lens.workload import mappings, sandbox
from otel_lens.workload.failure import ReadError, process_gone

_Result = TypeVar("_Result")

#: How long one request to a file system may take before others stop joining it.
PATIENCE_S = 1.0

_STATX = {"x86_64": 332, "aarch64": 291}
_AT_EMPTY_PATH, _AT_STATX_DONT_SYNC, _STATX_BASIC_STATS = 0x1000, 0x4000, 0x7FF
#: Of `struct statx`: the inode, the size, the times of change and modification, and the device.
_STATUS = struct.Struct("32xQQ48xqI4xqI4x8xII112x")

_libc = ctypes.CDLL(None)
#: The turns in progress, each with its user and device, and its start.
_turns: dict[object, tuple[tuple[int, int], float]] = {}


class Status(NamedTuple):
    device: int = 0
    inode: int = 0
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0


class HeldFile:
    """An O_PATH descriptor. It keeps the inode, and names it to uprobes, but only a child opens it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def mapped(cls, pid: int, mapping: mappings.Mapping) -> "HeldFile":
        """Returns the file behind a process's mapping. Raises ReadError."""
        return cls(sandbox.locate(functools.partial(mappings.open_file, pid, mapping)))

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def status(self) -> Status:
        """Returns what the kernel last knew of the file, without asking its server, or zeros."""
        found = ctypes.create_string_buffer(_STATUS.size)
        flags = _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
        if _libc.syscall(_STATX[platform.machine()], self._descriptor, b"", flags, _STATX_BASIC_STATS, found):
            return Status()
        inode, size, changed_s, changed_ns, modified_s, modified_ns, *device = _STATUS.unpack(found.raw)
        return Status(
            os.makedev(*device), inode, size, modified_s * 10**9 + modified_ns, changed_s * 10**9 + changed_ns
        )

    def parse(self, function: Callable[[BinaryIO], _Result]) -> _Result:
        """Returns what a function makes of the open file, in an unprivileged child. Raises ReadError."""
        return sandbox.parse(function, reopen, self._descriptor)


def reopen(handle: int) -> BinaryIO:
    """Opens the file that a `HeldFile` holds. Only a child may call it."""
    try:
        return open(os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)
    except OSError as error:
        raise ReadError(
            "file_unreadable", f"A mapped file cannot be opened: {error.strerror}", "Check its file system"
        ) from None


@contextlib.contextmanager
def turn(pid: int, device: int) -> Iterator[None]:
    """Surrounds work on a process's files on one device.

    Raises ReadError at once if earlier work there has not ended in time, so that a hung mount holds one
    thread and one child, however many processes use it. Users are kept apart, as one can mount something over
    the path to a healthy file.
    """
    try:
        place = os.stat(f"/proc/{pid}").st_uid, device
    except OSError:
        raise process_gone(pid) from None
    now, token = time.monotonic(), object()
    if any(other == place and now - began > PATIENCE_S for other, began in list(_turns.values())):
        raise ReadError(
            "file_stalled", f"A file system that process {pid} uses does not answer", "Check its mounts"
        )
    _turns[token] = place, now
    try:
        yield
    finally:
        del _turns[token]
