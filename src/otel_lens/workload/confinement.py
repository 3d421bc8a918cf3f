"""Takes from the calling process every privilege, and all but the system calls that parsing needs."""

import ctypes
import errno
import os
import platform
import resource
import signal
import struct

from otel_lens.workload.failure import ReadError

NOBODY = 65534
MOST_MEMORY = 256 << 20

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522

#: Numbers on x86-64 and on arm64. None of these calls opens anything or reaches another process.
_ALLOWED = {
    "read": (0, 63),
    "pread64": (17, 67),
    "lseek": (8, 62),
    "close": (3, 57),
    "sendto": (44, 206),
    "shutdown": (48, 210),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "brk": (12, 214),
    "futex": (202, 98),
    "clock_gettime": (228, 113),
    "rt_sigreturn": (15, 139),
    "exit_group": (231, 94),
}
#: By machine, its column in `_ALLOWED` and its AUDIT_ARCH.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_libc = ctypes.CDLL(None, use_errno=True)


def confine(cpu_s: float) -> None:
    """Confines this process, which must have one thread, or raises ReadError.

    Root becomes `nobody`. Without CAP_SETUID it cannot, and only the filter keeps it from root's files.
    """
    for limit, most in (
        (resource.RLIMIT_DATA, MOST_MEMORY),
        (resource.RLIMIT_AS, 4 * MOST_MEMORY),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_NPROC, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    if 0 in os.getresuid():
        _become_nobody()
    instructions = _filter()
    program = ctypes.create_string_buffer(instructions)
    described = struct.pack("HP", len(instructions) // 8, ctypes.addressof(program))
    # Emptying the permitted and inheritable sets empties the ambient one too.
    if (
        _libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
        or _libc.prctl(_PR_SET_DUMPABLE, None, None, None, None)
        or _libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), None, None, None)
        or _libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), described, None, None)
    ):
        raise ReadError(
            "parser_failed",
            f"The agent's child process cannot give up its privileges: {os.strerror(ctypes.get_errno())}",
            "Allow the agent `capset` and `prctl`, on a kernel with CONFIG_SECCOMP_FILTER",
        )


def _become_nobody() -> None:
    for change, ids in ((os.setgroups, ([],)), (os.setresgid, (NOBODY,) * 3), (os.setresuid, (NOBODY,) * 3)):
        try:
            change(*ids)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EINVAL):  # no capability, or no such id here
                raise


def _filter() -> bytes:
    """Returns a seccomp program that makes every call fail with EPERM but those in `_ALLOWED`."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EPERM
    column, architecture = _MACHINES[platform.machine()]
    numbers = [both[column] for both in _ALLOWED.values()]
    rules = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, len(numbers) + 1, architecture),
        (load, 0, 0, 0),
        *((jump_if_equal, len(numbers) - at, 0, number) for at, number in enumerate(numbers)),
        (give, 0, 0, refuse),
        (give, 0, 0, allow),
    ]
    return b"".join(struct.pack("HBBI", *rule) for rule in rules)
