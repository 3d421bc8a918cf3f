"""The kernel's own measure of the time that BPF programs take, for benchmarks."""

import contextlib
import os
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


def nanoseconds(pid="self"):
    """The time so far in all the programs that a process holds."""
    programs = {}
    for note in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            fields = dict(line.split(":", 1) for line in note.read_text().splitlines() if ":" in line)
            if "run_time_ns" in fields:
                programs[fields["prog_id"]] = int(fields["run_time_ns"])
    return sum(programs.values())
