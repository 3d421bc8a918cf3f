"""The kernel's own measure of the time that BPF programs take, for benchmarks."""

import contextlib
import ctypes
import os
from collections import Counter
from pathlib import Path

from otel_lens.loader.libbpf import checked, library


@contextlib.contextmanager
def measured():
    """The kernel keeps statistics while this descriptor is open. That adds two clock reads to each run."""
    fd = checked(library().bpf_enable_stats(0))
    try:
        yield
    finally:
        os.close(fd)


def descriptors(pid="self"):
    """What the kernel says of each descriptor that a process holds."""
    for note in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield dict(line.partition(":\t")[::2] for line in note.read_text().splitlines())


def name_of(kind, number):
    """The first 15 characters of the name of the `prog` or `map` with this id."""
    fd, info = (
        checked(getattr(library(), f"bpf_{kind}_get_fd_by_id")(number)),
        ctypes.create_string_buffer(80),
    )
    library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(len(info))))
    os.close(fd)
    return info.raw[{"prog": 64, "map": 24}[kind] :][:16].rstrip(b"\0").decode()


def _by_id(pid):
    return {int(one["prog_id"]): int(one["run_time_ns"]) for one in descriptors(pid) if "run_time_ns" in one}


def nanoseconds(pid="self"):
    """The time so far in all the programs that a process holds."""
    return sum(_by_id(pid).values())


def by_program(pid="self"):
    """The same, by the programs' names, without their numbers of arguments."""
    times = Counter()
    for number, ns in _by_id(pid).items():
        times[name_of("prog", number).partition("__")[0].rstrip("_")] += ns
    return times
