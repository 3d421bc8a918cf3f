"""Time stalled in reclaim and in major page faults."""

from typing import Any, ClassVar

from otel_lens.model import Attributes
from otel_lens.semconv import memory
from otel_lens.sensor.probe import BpfProbe, EventKind, slow
from otel_lens.timeline.ledger import Ledger


def _reclaim(kind: str) -> tuple[str, ...]:
    return f"mm_vmscan_{kind}_reclaim_begin", f"mm_vmscan_{kind}_reclaim_end"


class MemoryProbe(BpfProbe):
    name = "memory"
    eager = True
    settings = (slow("memory", "100ms", "A stall"),)
    optional_hooks: ClassVar = {
        "stalls while the host is short of memory are not seen": _reclaim("direct"),
        "stalls at a cgroup's memory limit are not seen": _reclaim("memcg"),
        "stalls while one NUMA node is short of memory are not seen": _reclaim("node"),
        "reading the same files again is not told from streaming": ("mm_filemap_add_to_page_cache",),
    }

    def start(self) -> None:
        ledger = Ledger(self.shared.kernel)
        ledger.start()
        super().start()
        ledger.control.fault_event = self.object.layouts.named("memory_events").EVENT_MAJOR_FAULT
        causes = self.object.layouts.named("memory_cause")
        names = {cause: cause.name.removeprefix("CAUSE_").lower() for cause in causes}
        self._major_fault = memory.STALL_SPAN, {memory.CAUSE: names.pop(causes.CAUSE_MAJOR_FAULT)}
        self._reclaims = names

    def event_kinds(self) -> tuple[EventKind, ...]:
        return (
            EventKind(memory.RECLAIM, "EVENT_RECLAIM", "memory_stall", self._describe),
            EventKind(memory.MAJOR_FAULT, "EVENT_MAJOR_FAULT", "memory_stall", lambda _: self._major_fault),
            EventKind(memory.READ_IN, "EVENT_READ_IN", "memory_stall", lambda _: ("", {})),
            EventKind(memory.READ_AGAIN, "EVENT_READ_AGAIN", "memory_stall", lambda _: ("", {})),
        )

    def _describe(self, stall: Any) -> tuple[str, Attributes]:
        return memory.STALL_SPAN, {memory.CAUSE: self._reclaims[stall.cause]}


PROBE = MemoryProbe
