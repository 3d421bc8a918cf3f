"""Creates memfds. Conda's Pythons are built against a glibc so old that they lack `os.memfd_create`."""

import ctypes
import os

ADD_SEALS, GET_SEALS = 1033, 1034
SEAL_SHRINK, SEAL_WRITE = 2, 8

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


def create(name: str) -> int:
    """Returns the descriptor of a new memfd, which can be sealed and is closed on exec."""
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)
