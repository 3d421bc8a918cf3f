"""Reads processes and cgroup hierarchies from `/proc`. A `process` argument is a pid or "self"."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from otel_lens.model import LensError


def _read(path: str) -> str:
    """Returns a file's text. Text mode would turn a carriage return in a name into a line break."""
    return Path(path).read_bytes().decode(errors="replace")


def _memberships(process: int | str) -> list[tuple[str, str, str]]:
    """Returns the number, controllers and path of each of a process's cgroups."""
    return re.findall(r"^([0-9]+):([^:\n]*):(.*)", _read(f"/proc/{process}/cgroup"), re.MULTILINE)


def cgroups_of(process: int | str) -> dict[str, str]:
    """Returns a process's cgroup path in each hierarchy, keyed by the controllers: "" for v2."""
    return {controllers: path for _, controllers, path in _memberships(process)}


def hierarchies() -> dict[int, str]:
    """Returns each cgroup hierarchy's controllers, by its number. v2 is number 0."""
    return {0: ""} | {int(number): controllers for number, controllers, _ in _memberships("self")}


def hierarchy_of(folder: Path) -> int:
    """Returns the number of the hierarchy that a cgroup's folder is in, or raises LensError."""
    with contextlib.suppress(OSError):
        device = (folder / "cgroup.procs").stat().st_dev
        for line in _read("/proc/self/mountinfo").rstrip("\n").split("\n"):
            filesystem, *_, options = line.partition(" - ")[2].split(" ")
            if line.split(" ")[2] == f"{os.major(device)}:{os.minor(device)}":
                for number, controllers in hierarchies().items():
                    if filesystem == ("cgroup" if number else "cgroup2") and (
                        not number or controllers.split(",")[0] in options.split(",")
                    ):
                        return number
    raise LensError(f"{folder} is not a cgroup", "Name a folder beneath /sys/fs/cgroup")


def members(folder: Path) -> list[int]:
    """Returns the pids in a cgroup and in all groups beneath it."""
    found: list[int] = []
    for cgroup, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            found += filter(None, map(int, _read(f"{cgroup}/cgroup.procs").split()))
    return found


def process_of(pid: int) -> int:
    """Returns the pid of the process that a process or thread id belongs to. Raises LensError if none."""
    try:
        return int(re.findall(r"^Tgid:\s*(\d+)", _read(f"/proc/{pid}/status"), re.MULTILINE)[0])
    except OSError:
        raise LensError(f"There is no process {pid}", "Give a pid as `ps` shows it here") from None


def environment(process: int | str) -> dict[str, str]:
    """Returns the environment that a process started with."""
    entries = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def pids() -> list[int]:
    """Returns the pid of every process that is visible here."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def with_descendants(roots: Collection[int]) -> list[int]:
    """Returns the given pids, followed by those of all their descendants."""
    children = defaultdict(list)
    for pid in pids():
        with contextlib.suppress(OSError, IndexError):
            children[int(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1])].append(pid)
    found = list(roots)
    for pid in found:
        found += children.pop(pid, ())
    return found
