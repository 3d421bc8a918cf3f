"""Touches the pages of a workload's files. That may hang, so call these through `sandbox.reach`."""

import mmap
import os
from collections.abc import Iterable

from otel_lens.workload.held_file import reopen


def has_breakpoint(offset: int, handle: int) -> bool:
    """Returns whether a uprobe is attached at an offset of the inode that lies beneath a file.

    The kernel does not say which inode that is, but it writes breakpoints into every private mapping of it.
    """
    with reopen(handle) as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as mapped:
        return mapped[offset : offset + 4] != os.pread(file.fileno(), 4, offset)


def fetch(offsets: Iterable[int], handle: int) -> None:
    """Brings the pages at these offsets of a file into the page cache."""
    with reopen(handle) as file:
        for offset in offsets:
            os.pread(file.fileno(), 16, offset)
