"""Workloads with disk faults. The disk is a loop device over memory, which goes away when it is closed."""

import contextlib
import fcntl
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterator

from otel_lens.workload import memfd

_LOOP_CONFIGURE, _LOOP_GET_FREE, _AUTOCLEAR = 0x4C0A, 0x4C82, 4
_MIB = 1 << 20


@contextlib.contextmanager
def scratch_disk(size: int = 8 * _MIB) -> Iterator[tuple[int, int]]:
    """Creates a disk, and yields descriptors of the device (for direct I/O) and of the memory behind it."""
    with contextlib.ExitStack() as stack:
        memory = memfd.create("otel-lens-disk")
        stack.callback(os.close, memory)
        os.ftruncate(memory, size)
        with open("/dev/loop-control", "rb") as control:
            fcntl.flock(control, fcntl.LOCK_EX)
            device = os.open(f"/dev/loop{fcntl.ioctl(control, _LOOP_GET_FREE)}", os.O_RDWR | os.O_DIRECT)
            stack.callback(os.close, device)
            # struct loop_config has the backing file's descriptor at offset 0, and the flags at 60.
            fcntl.ioctl(device, _LOOP_CONFIGURE, struct.pack("I56xI240x", memory, _AUTOCLEAR))
        yield device, memory


def stalling(faulty: bool) -> None:
    """Writes to a disk that stalls.

    A big write to the memory behind the disk holds that file's lock, and the disk's own writes wait for it.
    """

    def hog() -> None:
        os.pwritev(memory, [bytes(_MIB)] * 192, 8 * _MIB)
        os.ftruncate(memory, 8 * _MIB)

    block = mmap.mmap(-1, 4096)
    with scratch_disk() as (device, memory):
        for _ in range(8):
            stall = threading.Thread(target=hog if faulty else None)
            stall.start()
            for _ in range(25):
                time.sleep(0.001)
                os.pwrite(device, block, 0)
            stall.join()


def failing(faulty: bool) -> None:
    """Writes to a disk that fails, because the memory behind it is sealed against writes."""
    with scratch_disk() as (device, memory):
        if faulty:
            fcntl.fcntl(memory, memfd.ADD_SEALS, memfd.SEAL_WRITE)
        with contextlib.suppress(OSError):
            os.pwrite(device, mmap.mmap(-1, 4096), 0)
