"""A network namespace of a test's own: loopback, and no route out."""

import contextlib
import ctypes
import os
import subprocess

from lab import withheld

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def entered():
    """Moves the calling thread there, and with it the sockets, threads and processes that it makes."""
    with open("/proc/thread-self/ns/net") as home:
        _check(libc.unshare(CLONE_NEWNET))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            with withheld.connects():
                yield
        finally:
            _check(libc.setns(home.fileno(), CLONE_NEWNET))
