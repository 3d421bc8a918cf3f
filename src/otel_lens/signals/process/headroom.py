"""Finds how much more memory a process can take before its cgroup or the host runs out."""

import contextlib
from pathlib import Path

from otel_lens.signals.process.facts import Headroom
from otel_lens.workload import procfs

_MEMINFO = Path("/proc/meminfo")
#: The files of a cgroup's limit and usage, and the prefix in its `memory.stat`: in v2, then in v1.
_LAYOUTS = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def of_process(pid: int, known: dict[Path | None, Headroom]) -> Headroom:
    """Returns the limit that leaves a process least room. `known` caches that by cgroup. Raises OSError."""
    if (folder := procfs.cgroup_folder(pid, "memory")) not in known:
        known[folder] = of_cgroup(folder)
    return known[folder]


def of_cgroup(folder: Path | None) -> Headroom:
    """Returns the tightest of the limits of a cgroup, its ancestors and the host."""
    host = _numbers(_MEMINFO)
    total = host["MemTotal:"] * 1024
    limits = [Headroom(host["MemAvailable:"] * 1024, total)]
    for group in (folder, *folder.parents) if folder else ():
        if not (group / "cgroup.procs").exists():
            break
        for limit_file, usage_file, prefix in _LAYOUTS:
            with contextlib.suppress(OSError, ValueError, KeyError):  # the other layout, or `max`
                if (limit := int((group / limit_file).read_bytes())) < total:
                    stat = _numbers(group / "memory.stat")
                    # The kernel drops cached files before it kills.
                    cached = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
                    used = int((group / usage_file).read_bytes()) - cached
                    limits.append(Headroom(max(limit - used, 0), limit, group.name))
    return min(limits, key=lambda one: one.room)


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
