"""Tells the kernel which processes to watch."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from otel_lens.loader import Kernel
from otel_lens.model import LensError
from otel_lens.workload import procfs

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC
_MOST_CGROUPS = 256


@dataclass(frozen=True)
class Targets:
    """These processes and cgroups with their descendants, or the whole host."""

    pids: tuple[int, ...] = ()
    cgroups: tuple[Path, ...] = ()
    host: bool = False


class Scope:
    def __init__(self, kernel: Kernel, targets: Targets) -> None:
        if len(targets.cgroups) > _MOST_CGROUPS:
            raise LensError(f"More than {_MOST_CGROUPS} cgroups are named", "Name a parent of theirs instead")
        self._kernel, self._targets = kernel, targets
        self._roots = {procfs.process_of(pid) for pid in targets.pids}
        self._roles = kernel.core.layouts.named("lens_role")
        namespace = os.stat("/proc/self/ns/pid").st_ino
        kernel.state.pid_namespace = 0 if namespace == _INITIAL_PID_NAMESPACE else namespace
        self._assign(os.getpid(), self._roles.ROLE_AGENT)
        watched = kernel.maps["watched_cgroups"]
        for folder in targets.cgroups:
            watched.put(cgroup_id(procfs.hierarchy_of(folder), folder.stat().st_ino), watched.Value(1))

        kernel.start(kernel.core, {})
        # The kernel follows a process's forks once it is assigned. A second look finds those made before.
        for _ in range(2 if self._roots else 0):
            for pid in procfs.with_descendants(self._roots):
                self._assign(pid, self._roles.ROLE_WATCHED, if_new=True)

    def begin(self) -> None:
        """Call it once every probe is attached, so that no event is seen to start and not to end."""
        scope = (
            "SCOPE_HOST" if self._targets.host else "SCOPE_CGROUPS" if self._targets.cgroups else "SCOPE_PIDS"
        )
        self._kernel.state.scope = self._kernel.core.layouts.named("lens_scope")[scope]

    def running(self) -> set[int]:
        """The targets' processes, as `/proc` has them now."""
        if self._targets.host:
            return set(procfs.pids()) - {os.getpid()}
        pids = {pid for folder in self._targets.cgroups for pid in procfs.members(folder)}
        return pids.union(procfs.with_descendants(self._roots) if self._roots else ()) - {os.getpid()}

    def follow(self, pid: int) -> None:
        """Makes the kernel notice a process's exec and exit even if it never has an event."""
        self._assign(pid, self._roles.ROLE_NONE, if_new=True)

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """A child that is started in here is watched from its exec."""
        self._assign(os.getpid(), self._roles.ROLE_LAUNCHER)
        try:
            yield
        finally:
            self._assign(os.getpid(), self._roles.ROLE_AGENT)

    def _assign(self, pid: int, role: int, *, if_new: bool = False) -> None:
        processes = self._kernel.maps["processes"]
        processes.put(pid, processes.Value(role=role), if_new=if_new)


def cgroup_id(hierarchy: int, inode: int) -> int:
    """As `lens_cgroup_id` makes it."""
    return 1 << 63 | hierarchy << 48 | inode & (1 << 48) - 1


def hierarchy_in(identifier: int) -> int | None:
    """The hierarchy of a cgroup's id. A process's owner id has none."""
    return identifier >> 48 & 0x7FFF if identifier >> 63 else None
