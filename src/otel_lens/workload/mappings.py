"""Lists a process's memory mappings, and opens the exact files behind them."""

import os
import re
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from otel_lens.model.text import decode, printable
from otel_lens.workload.failure import ReadError, not_permitted, process_gone

MOST_MAPPINGS = 65_536
MOST_TEXT = 32 << 20

_QUICK_TEXT = 1 << 18
_DELETED = b" (deleted)"


class Mapping(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    executable: bool
    offset: int
    device: int
    inode: int  # 0 where there is no file
    path: bytes  # or the kernel's label, such as [heap]
    deleted: bool

    @property
    def name(self) -> str:
        """The last part of the path, made safe to print."""
        return printable(decode(os.path.basename(self.path)))

    def link(self, pid: int) -> str:
        """Returns the path of the kernel's link to the file, which lasts as long as the mapping."""
        return f"/proc/{pid}/map_files/{self.start:x}-{self.end:x}"


def read(pid: int, containing: bytes = b"") -> list[Mapping]:
    """Returns the process's mappings that have a file or a label, in address order. Raises ReadError.

    With `containing`, it returns only those whose path contains it, which is cheaper.
    """
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            if maps.peek(1):
                return parse(maps, containing)
    except PermissionError:
        raise not_permitted(pid) from None
    except OSError:
        pass
    raise process_gone(pid)


def mentions(pid: int, pattern: re.Pattern[bytes]) -> bool:
    """Returns False if the pattern is nowhere in a process's list of mappings. It is quicker than `read`."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            text = maps.read(_QUICK_TEXT)
    except OSError:
        return True  # so that `read` says why
    return len(text) == _QUICK_TEXT or bool(pattern.search(text))


def parse(maps: BinaryIO, containing: bytes = b"") -> list[Mapping]:
    """Works like `read`, on an open file in the format of /proc/PID/maps."""
    found: list[Mapping] = []
    size = 0
    for line in maps:
        size += len(line)
        fields = line.removesuffix(b"\n").split(None, 5) if containing in line else ()
        if len(fields) == 6 and containing in fields[5]:
            found.append(_mapping(*fields))
        if size > MOST_TEXT or len(found) > MOST_MAPPINGS:
            raise ReadError(
                "maps_oversized",
                f"The process's list of mappings is over {MOST_MAPPINGS:,} files or {MOST_TEXT >> 20} MiB",
                "Have it map fewer files, or give it a parent span in TRACEPARENT",
            )
    return found


def _mapping(
    addresses: bytes, access: bytes, offset: bytes, device: bytes, inode: bytes, path: bytes
) -> Mapping:
    start, end = addresses.split(b"-")
    major, minor = device.split(b":")
    return Mapping(
        int(start, 16),
        int(end, 16),
        b"x" in access,
        int(offset, 16),
        os.makedev(int(major, 16), int(minor, 16)),
        int(inode),
        path.removesuffix(_DELETED).replace(b"\\012", b"\n"),
        path.endswith(_DELETED),
    )


def open_file(pid: int, mapping: Mapping) -> BinaryIO:
    """Opens the regular file behind a mapping, even if it is in a container, replaced or deleted.

    Its file system may hang, so the agent calls this only in a child (`sandbox`). Raises ReadError.
    """
    try:
        return _open_regular(mapping.link(pid).encode())
    except OSError:
        pass  # Those links need CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
    try:
        for path, device in _paths(pid, mapping):
            try:
                return _open_regular(path, mapping.inode, device)
            except OSError:
                continue
    except PermissionError:
        raise not_permitted(pid) from None
    except OSError:
        raise process_gone(pid) from None
    raise unreachable(pid, mapping)


def unreachable(pid: int, mapping: Mapping) -> ReadError:
    return ReadError(
        "file_unreadable",
        f"Process {pid} maps {mapping.name}, which was replaced, is out of reach or is no regular file",
        "Restart the application, or give the agent CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN",
    )


def _paths(pid: int, mapping: Mapping) -> Iterator[tuple[bytes, int | None]]:
    """Yields each path at which the file may be, with the device that it must be on, or None for any."""
    root = f"/proc/{pid}/root".encode()
    # The kernel writes the path as we would see it, so for a chroot it begins with the chroot's folder.
    inside = mapping.path.removeprefix(os.readlink(root).rstrip(b"/") + b"/")
    # On overlayfs and btrfs, stat and the list of mappings disagree about the device.
    yield root + b"/" + inside, None
    yield mapping.path, mapping.device  # mapped before the process changed its root


def _open_regular(path: bytes, inode: int | None = None, device: int | None = None) -> BinaryIO:
    """Opens a regular file without blocking. Raises OSError for any other kind, inode or device."""
    # O_PATH opens nothing: a FIFO cannot block it, and a device's driver is not called.
    handle = os.open(path, os.O_PATH)
    try:
        found = os.fstat(handle)
        same = inode in (None, found.st_ino) and device in (None, found.st_dev)
        if not (same and stat.S_ISREG(found.st_mode)):
            raise FileNotFoundError(path)
        # O_NONBLOCK: do not wait for the holder of a lease.
        return open(os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)
    finally:
        os.close(handle)
