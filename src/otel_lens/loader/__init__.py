"""The C probes, and what loads them."""

from otel_lens.bpf.kernel import Kernel
from otel_lens.bpf.maps import Map
from otel_lens.bpf.objects import ProbeObject

__all__ = ["Kernel", "Map", "ProbeObject"]
