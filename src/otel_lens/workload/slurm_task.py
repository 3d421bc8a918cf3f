"""Finds the owner of a running Slurm task from `/proc`, when the agent did not see the task start."""

import contextlib
from pathlib import Path

from otel_lens.workload import procfs


def first_process(pid: int, task_path: str) -> int | None:
    """Returns the farthest ancestor of a process that is in its task's cgroup, or None if it has gone.

    `task_path` is the end of that cgroup's path, which is the same in every cgroup namespace.
    """
    first = None
    with contextlib.suppress(OSError):
        while pid and f"{task_path}/" in f"{procfs.cgroups_of(pid).get('', '')}/":
            first, pid = pid, int(_status(pid, "PPid"))
        return first
    return None


def real_uid(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return int(_status(pid, "Uid"))
    return None


def owner(first: int) -> int | None:
    """Returns the user of a task's first process, if Slurm started it and says that the job is that user's.

    The environment can only rule a user out, as when a job of root's has switched to another. Reading it may
    block.
    """
    with contextlib.suppress(OSError):
        uid = _status(first, "Uid")
        started_by_slurm = _status(int(_status(first, "PPid")), "Name") == "slurmstepd"
        if started_by_slurm and procfs.environment(first).get("SLURM_JOB_UID") == uid:
            return int(uid)
    return None


def _status(pid: int, field: str) -> str:
    """Returns the first value of a field of `/proc/PID/status`."""
    text = "\n" + Path(f"/proc/{pid}/status").read_bytes().decode(errors="replace")
    return text.partition(f"\n{field}:\t")[2].partition("\n")[0].partition("\t")[0]
