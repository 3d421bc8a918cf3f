"""Finds the owner of a running Slurm task from `/proc`, when the agent did not see the task start.

A `task_path` is the end of the path of a task's cgroup, which is the same in every cgroup namespace.
"""

import contextlib
from pathlib import Path

from otel_lens.workload import procfs


def descends_from_root(pid: int, task_path: str) -> bool:
    """Returns whether the process's farthest ancestor in its task is root's. False if it has gone."""
    uid = None
    with contextlib.suppress(OSError):
        while pid and _is_in(pid, task_path):
            uid, pid = _status(pid, "Uid"), int(_status(pid, "PPid"))
    return uid == "0"


def owner(task_path: str) -> int | None:
    """Returns the user of the process that slurmstepd started, if that is the user whom Slurm named to it.

    The environment can only rule a user out, as when a job of root's has switched to another. Reading it may
    block.
    """
    started = []
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            if _is_in(pid, task_path) and _status(int(_status(pid, "PPid")), "Name") == "slurmstepd":
                started.append((_status(pid, "Uid"), procfs.environment(pid).get("SLURM_JOB_UID")))
    match list(set(started)):  # more than one if slurmstepd has adopted orphans
        case [(uid, named)] if uid == named:
            return int(uid)
    return None


def _is_in(pid: int, task_path: str) -> bool:
    memberships = Path(f"/proc/{pid}/cgroup").read_bytes().decode(errors="replace")
    return f"{task_path}/" in memberships.replace("\n", "/\n")


def _status(pid: int, field: str) -> str:
    """Returns the first value of a field of `/proc/PID/status`."""
    text = "\n" + Path(f"/proc/{pid}/status").read_bytes().decode(errors="replace")
    return text.partition(f"\n{field}:\t")[2].partition("\n")[0].partition("\t")[0]
