"""Loads the C of `bpf/` into the kernel, with libbpf or BCC, and attaches it."""

from otel_lens.loader.kernel import Kernel
from otel_lens.loader.maps import Map
from otel_lens.loader.objects import ProbeObject

__all__ = ["Kernel", "Map", "ProbeObject"]
