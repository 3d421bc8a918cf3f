"""Functions for the sandbox's child to run. It imports them by name."""

import contextlib
import errno
import os
import socket

from otel_lens.workload.failure import process_gone


def nothing():
    return None


def own_status():
    descriptors = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{number}").partition(":")[0])
    return os.open("/proc/self/status", os.O_RDONLY), os.getpid(), descriptors


def describe(prepared) -> dict[str, list[str]]:
    """The fields of its /proc/self/status, its descriptors and environment, and what it is refused."""
    status, pid, descriptors = prepared
    lines = (line.partition(":") for line in os.read(status, 1 << 16).decode().splitlines())
    attempts = {
        "open": lambda: os.open("/dev/null", os.O_RDONLY),
        "signal": lambda: os.kill(pid, 0),
        "socket": socket.socketpair,
        "fork": lambda: os.fork() or os._exit(0),
    }
    refused = []
    for name, attempt in attempts.items():
        try:
            attempt()
        except OSError as error:
            refused += [name] * (error.errno == errno.EPERM)
    fields = {name: value.split() for name, _, value in lines}
    return fields | {"descriptors": sorted(descriptors), "environment": [*os.environ], "refused": refused}


def spins(_) -> None:
    while True:
        pass


def hoards(_) -> int:
    return len(b"x" * (512 << 20))


def lies(_) -> int:
    return "text"


def fails(_) -> None:
    raise process_gone(7)


def answers(_) -> int:
    return 23
