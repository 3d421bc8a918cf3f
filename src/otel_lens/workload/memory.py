"""Reads another process's memory, without stopping it."""

import ctypes
import errno
import struct

from otel_lens.workload.failure import ReadError, not_permitted, process_gone

_Iovec = ctypes.c_size_t * 2  # struct iovec

# Unlike /proc/PID/mem, this call respects page protections and never touches a device's registers.
_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_readv.argtypes = [ctypes.c_int, _Iovec, ctypes.c_ulong, _Iovec, ctypes.c_ulong, ctypes.c_ulong]
_readv.restype = ctypes.c_ssize_t


def read(pid: int, address: int, size: int) -> bytes:
    """Returns exactly `size` bytes of the process's memory, or raises ReadError. The caller limits `size`."""
    buffer = ctypes.create_string_buffer(size)
    copied = _readv(pid, _Iovec(ctypes.addressof(buffer), size), 1, _Iovec(address, size), 1, 0)
    if copied == size:
        return buffer.raw
    error = ctypes.get_errno() if copied < 0 else errno.EFAULT
    if error == errno.ESRCH:
        raise process_gone(pid)
    if error in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        raise not_permitted(pid)
    raise ReadError(
        "context_unmapped",
        f"The context of process {pid} points at {address:#x}, where it has no readable memory",
        "If this lasts, report it to the makers of the application's tracing library",
    )


def words(pid: int, address: int, count: int) -> tuple[int, ...]:
    """Reads `count` signed 64-bit words. An address in user space is positive when read so."""
    return struct.unpack(f"{count}q", read(pid, address, 8 * count))
