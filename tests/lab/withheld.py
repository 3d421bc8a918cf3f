"""Proof that the kernel ended an operation without running BPF programs, which no probe can see."""

import contextlib
import os
from collections import Counter
from ctypes import byref, c_uint32, c_uint64, c_void_p

from lab import compile

from otel_lens.loader.libbpf import checked, library

#: By disk, or "connects", since this was last cleared.
completions = Counter()


def _wanted():
    """Guests need no witness, and benchmarks would be slowed by one."""
    return "PYTEST_CURRENT_TEST" in os.environ and "LENS_TEST_GUEST" not in os.environ


@contextlib.contextmanager
def _counting(name, tracepoint, subject):
    """Attaches a bare program, and yields a function that reads its count for this subject."""
    flags = ("-target", "bpfel-freestanding", "-g", "-c", "-DLENS_ARCH_x86_64")
    built = compile.program(f"{name}.o", *flags, f"{name}.bpf.c", compiler=compile.ZIG)
    key, count, libbpf = c_uint32(subject), c_uint64(), library()
    with contextlib.ExitStack() as held:
        witness = libbpf.bpf_object__open_file(bytes(built), None)
        held.callback(libbpf.bpf_object__close, witness)
        checked(libbpf.bpf_object__load(witness))
        counts = libbpf.bpf_object__find_map_fd_by_name(c_void_p(witness), b"counts")
        checked(libbpf.bpf_map_update_elem(counts, byref(key), byref(count), 0))
        program = libbpf.bpf_program__fd(libbpf.bpf_object__next_program(witness, None))
        held.callback(os.close, checked(libbpf.bpf_raw_tracepoint_open(tracepoint, program)))

        def read():
            checked(libbpf.bpf_map_lookup_elem(counts, byref(key), byref(count)))
            return count.value

        yield read


def _note(what, missing):
    if missing > 0:
        completions[what] += missing


def _completed(disk):
    """Reads, writes, discards and flushes."""
    fields = (disk.sysfs / "stat").read_text().split()
    return sum(int(fields[place]) for place in (0, 4, 11, 15))


@contextlib.contextmanager
def requests(disk):
    """Compares the disk's statistics with the completions that ran a hook."""
    if not _wanted():
        yield
        return
    major, minor = map(int, (disk.sysfs / "dev").read_text().split(":"))
    with _counting("completions", b"block_rq_complete", major << 20 | minor) as hooked:
        before = _completed(disk)
        try:
            yield
        finally:
            # The hook comes before the statistics, so a request in flight cannot look withheld.
            _note(disk.name, _completed(disk) - before - hooked())


@contextlib.contextmanager
def connects():
    """Those of the calling thread's network namespace."""
    if not _wanted():
        yield
        return
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    with _counting("connect_ends", b"inet_sock_set_state", namespace) as unhooked:
        try:
            yield
        finally:
            _note("connects", unhooked())
