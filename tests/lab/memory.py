"""Programs that use memory, and, in guests, limits on it."""

import contextlib
import os
from pathlib import Path

from lab import cgroups
from lab.watching import python

MIB = 1 << 20

#: Touches a mapped file's first pages, one fault each, so many times. Each round begins with them uncached.
_FAULTS = """
    import mmap, os, sys
    file, pages, rounds = os.open(sys.argv[1], os.O_RDONLY), int(sys.argv[2]), int(sys.argv[3])
    for _ in range(rounds):
        if sys.argv[4] == "cold":
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file, pages * mmap.PAGESIZE, prot=mmap.PROT_READ) as mapped:
            mapped.madvise(mmap.MADV_RANDOM)
            mapped[:: mmap.PAGESIZE]
"""


def faults(path, pages, rounds=1, cache="cold"):
    return python(_FAULTS, path, pages, rounds, cache)


def hog(mib):
    return python("import sys; held = [b'x' * (1 << 20) for _ in range(int(sys.argv[1]))]", mib)


@contextlib.contextmanager
def limited(size):
    """A cgroup with that much memory. Guests only."""
    assert "LENS_TEST_GUEST" in os.environ
    with cgroups.scratch() as folder:
        (folder.parent / "cgroup.subtree_control").write_text("+memory")
        (folder / "memory.max").write_text(str(size))
        yield folder


@contextlib.contextmanager
def host_left_with(size):
    """Sets the rest aside as huge pages, which is far quicker than filling it. Guests only."""
    assert "LENS_TEST_GUEST" in os.environ
    available = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    pool = Path("/proc/sys/vm/nr_hugepages")
    pool.write_text(str((available - size) // (2 * MIB)))
    try:
        yield
    finally:
        pool.write_text("0")


def scored(adjustment, command):
    """The OOM killer takes the highest first."""
    return ["sh", "-c", 'echo $0 >/proc/self/oom_score_adj && exec "$@"', str(adjustment), *command]
