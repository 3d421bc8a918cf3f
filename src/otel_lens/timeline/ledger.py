"""The kernel's ledger of threads, which several probes read. bpf/ledger/ holds its C."""

import functools
import ipaddress
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from otel_lens.loader import Kernel
from otel_lens.model.text import decode
from otel_lens.model.timeline import Cause
from otel_lens.sensor.clock import boot_ns
from otel_lens.timeline.causes import Causes

#: A probe may start the ledger on the discovery thread.
_starting = threading.Lock()


class Ledger:
    """One probe's handle on the ledger. The probe turns on its own share of the work in `control`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.object = kernel.open("ledger")
        self.control = kernel.maps["ledger_control"].mapped()
        self._end_bits = self.object.layouts.constant("END_BITS")
        self._parts: list[Cause] = [
            (part.name.removeprefix("PART_").lower(), "") for part in self.object.layouts.named("ledger_part")
        ]

    def start(self) -> None:
        """Attaches the hooks, unless another probe has. Raises LensError."""
        with _starting:
            if not self._kernel.is_attached(self.object):
                self.control.attached = boot_ns()
                self._kernel.start(self.object, {})

    def waiting_threads(self) -> Iterator[Any]:
        """Yields the record of each thread whose latest wait is in no sums yet. It may still be waiting."""
        for _, thread in self._kernel.maps["ledger_threads"].items():
            if thread.wait.since and not thread.wait.until:
                yield thread

    def ends(self, sums: Any) -> dict[str, int]:
        """Returns when each part's last wait ended. The kernel keeps only the middle bits of those times."""
        last = sums.last >> self._end_bits
        ends = zip(self._parts, sums.ends, sums.parts, strict=True)
        return {
            part: last - (last - end) % 2**32 << self._end_bits for (part, _), end, ns in ends if end and ns
        }

    def cause(self, cause: Any) -> Cause:
        """Decodes a `struct ledger_cause`."""
        return self._parts[cause.part][0], _culprit(bytes(cause.culprit), cause.port)

    def causes(self, sums: Any) -> Causes:
        """Decodes a `struct ledger_sums`. What no culprit has is left under its part."""
        causes = defaultdict(int, [one for one in zip(self._parts, sums.parts[:], strict=True) if one[1]])
        for culprit in sums.culprits:
            if not culprit.ns:
                break
            cause = self.cause(culprit.cause)
            ns = min(culprit.ns, causes[cause[0], ""])
            causes[cause[0], ""] -= ns
            causes[cause] += ns
        return causes


@functools.lru_cache(maxsize=1024)
def _culprit(raw: bytes, port: int) -> str:
    if not port:
        return decode(raw)
    address = ipaddress.IPv6Address(raw)
    return f"{address.ipv4_mapped}:{port}" if address.ipv4_mapped else f"[{address}]:{port}"
