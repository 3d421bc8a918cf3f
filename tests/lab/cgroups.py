"""Cgroups beneath the test's own."""

import contextlib
import errno
import os
import time
import uuid
from pathlib import Path


def own_folders():
    """This process's folder in each mounted hierarchy, by its controllers ("" for v2)."""
    folders = {}
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for _, point, kind, options, *_ in mounts:
            if kind == ("cgroup" if controllers else "cgroup2") and (
                not controllers or controllers.split(",")[0] in options.split(",")
            ):
                folders[controllers] = Path(point + path)
    return folders


@contextlib.contextmanager
def scratch(controllers=None):
    """A fresh cgroup in that hierarchy, else in v2, else in v1's `pids`. It is removed with its children."""
    folders = own_folders()
    if controllers is None:
        controllers = "" if "" in folders else "pids"
    top = folders[controllers] / f"lens-test-{uuid.uuid4().hex[:8]}"
    top.mkdir()
    try:
        yield top
    finally:
        remove(top)


def remove(top):
    for folder, _, _ in os.walk(top, topdown=False):
        for attempts_left in reversed(range(100)):
            try:
                os.rmdir(folder)
                break
            except OSError as error:  # an exiting task leaves its cgroup a moment after it is reaped
                if error.errno != errno.EBUSY or not attempts_left:
                    raise
                time.sleep(0.05)


def inside(folder, command):
    """The command, run in that cgroup, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(folder), *command]
