"""Works out who named each group in a cgroup's path. A user who may make groups can give them any name."""

import stat
from typing import NamedTuple


class CgroupPath(NamedTuple):
    """A cgroup's path, and the uid that named each group in it, outermost first. None means not known."""

    path: str
    makers: tuple[int | None, ...]


def maker(uid: int, parent_uid: int, parent_mode: int, *, v1: bool) -> int:
    """Returns the uid that chose a group's name, from its directory's owner and its parent's.

    A new directory belongs to whoever made it. But root may then hand it over, as systemd and container
    runtimes do, so a group is also root's if nobody else can write to its parent. In cgroup v1, a parent's
    owner can rename a group that root made.
    """
    if not parent_uid and not parent_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return 0
    return uid or (parent_uid if v1 else 0)


def signed(name: str, uid: int) -> str:
    """Returns a name as it is if root chose it, and else in a form that cannot pass for one of root's."""
    return f"uid-{uid}:{name}" if uid else name
