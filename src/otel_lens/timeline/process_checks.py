"""Checks on a process that keeps a span log, made through /proc."""

import contextlib
import os
from pathlib import Path

from otel_lens import context
from otel_lens.workload import mappings


def alive(pid: int) -> bool:
    """Returns whether the process is still running. A zombie is not."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:
        pass
    return True


def uses_our_library(pid: int) -> bool:
    """Returns whether the process has mapped the publisher library that `run` probes, and not a copy.

    It may be slow, and raises `ReadError`.
    """
    paths = {os.fsdecode(mapping.path) for mapping in mappings.read(pid)}
    for path in paths:
        with contextlib.suppress(OSError):
            if path.endswith(f"/{context.LIBRARY.name}") and context.LIBRARY.samefile(
                f"/proc/{pid}/root{path}"
            ):
                return True
    return False


def clock_lead_ns(pid: int) -> int:
    """Returns how far the process's time namespace puts its boot time ahead of the kernel's."""
    try:
        seconds, ns = Path(f"/proc/{pid}/timens_offsets").read_text().split()[-2:]
    except (OSError, ValueError):  # it has exited, or the kernel has no time namespaces
        return 0
    return int(seconds) * 10**9 + int(ns)
