"""Proof that the kernel completed a disk's request without running BPF programs, which no probe can see."""

import contextlib
import os
from ctypes import byref, c_uint32, c_uint64, c_void_p

from lab import compile

from otel_lens.bpf.libbpf import checked, library

#: By disk, since this was last cleared.
completions = {}


def _completed(disk):
    """Reads, writes, discards and flushes."""
    fields = (disk.sysfs / "stat").read_text().split()
    return sum(int(fields[place]) for place in (0, 4, 11, 15))


@contextlib.contextmanager
def witnessed(disk):
    """Compares the disk's statistics with a bare program's count. Guests need none, and benchmarks would be
    slowed by it."""
    if "LENS_TEST_GUEST" in os.environ or "PYTEST_CURRENT_TEST" not in os.environ:
        yield
        return
    flags = ("-target", "bpfel-freestanding", "-g", "-c", "-DLENS_ARCH_x86_64")
    built = compile.program("completions.o", *flags, "completions.bpf.c", compiler=compile.ZIG)
    major, minor = map(int, (disk.sysfs / "dev").read_text().split(":"))
    device, count, libbpf = c_uint32(major << 20 | minor), c_uint64(), library()
    with contextlib.ExitStack() as held:
        witness = libbpf.bpf_object__open_file(bytes(built), None)
        held.callback(libbpf.bpf_object__close, witness)
        checked(libbpf.bpf_object__load(witness))
        counts = libbpf.bpf_object__find_map_fd_by_name(c_void_p(witness), b"completions")
        checked(libbpf.bpf_map_update_elem(counts, byref(device), byref(count), 0))
        program = libbpf.bpf_program__fd(libbpf.bpf_object__next_program(witness, None))
        held.callback(os.close, checked(libbpf.bpf_raw_tracepoint_open(b"block_rq_complete", program)))
        before = _completed(disk)
        try:
            yield
        finally:
            # The hook comes before the statistics, so a request in flight cannot look withheld.
            completed = _completed(disk) - before
            checked(libbpf.bpf_map_lookup_elem(counts, byref(device), byref(count)))
            if completed > count.value:
                completions[disk.name] = completed - count.value
