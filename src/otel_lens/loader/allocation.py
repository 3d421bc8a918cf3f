"""Whether the kernel can allocate a hash table's entries as hooks add them."""

import functools
import platform

from otel_lens.loader import host


@functools.cache
def is_safe_in_hooks() -> bool:
    """Returns whether the kernel has BPF's own allocator, which came in Linux 6.1.

    Without it a hook would call kmalloc, which can deadlock. With it, each table keeps a stock of entries on
    each CPU: at first 4, and from then on 32 to 96, or fewer if they are large. An interrupt refills the
    stock, without waiting for memory. A real-time kernel leaves that to a thread, which may run too late.
    """
    if "PREEMPT_RT" in platform.version():
        return False
    try:
        return b"\0bpf_mem_cache_alloc\0" in host.BTF.read_bytes()
    except OSError:
        return False
