"""Turns the kernel's owner ids into owners, from what it noted at each process's first event."""

import functools
import re
import time
from collections import Counter, OrderedDict
from typing import Any

from otel_lens.bpf import Kernel
from otel_lens.model import Owner, SpanRef
from otel_lens.model.text import decode
from otel_lens.probes.shared.scope import hierarchy_in
from otel_lens.workload import procfs
from otel_lens.workload.identity import identify

#: The kernel matches their first 8 bytes, and reads the sampled flag from the first.
_VARIABLES = ("TRACEPARENT", "OTEL_SERVICE_NAME")
#: W3C Trace Context. Only a later version than 00 may have more fields.
_TRACEPARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)
#: A closed socket goes on retransmitting after its process has gone.
_LINGER_S = 120
_MOST_LINGERING = 4096


class Owners:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        layouts = kernel.core.layouts
        self._notices = layouts.named("lens_notice")
        self._arrival, self._departure = layouts.named("lens_arrival"), layouts.named("lens_departure")
        self._hierarchies = procfs.hierarchies()
        self._path = functools.lru_cache(maxsize=2048)(self._find_path)
        self._owners: dict[int, Owner] = {}
        self._departed: OrderedDict[int, float] = OrderedDict()
        self._nobody = Owner(identify({}, "unknown", None))
        #: Why processes got no parent, for `lens.agent.dropped`.
        self.problems: Counter[str] = Counter()
        for slot, name in enumerate(_VARIABLES):
            kernel.state.variables[slot] = int.from_bytes(name.encode()[:8], "little")

    def __getitem__(self, identifier: int) -> Owner:
        if hierarchy_in(identifier) is None:
            return self._owners.get(identifier, self._nobody)
        return Owner(identify(self._cgroups([identifier]), "kernel", None))

    def read_notices(self) -> None:
        for record in self._kernel.notices.take():
            notice = int.from_bytes(record[:4], "little")
            if notice == self._notices.NOTICE_ARRIVAL:
                arrival = self._arrival.from_buffer_copy(record)
                self._owners[arrival.owner] = self._owner(arrival)
            elif notice == self._notices.NOTICE_DEPARTURE:
                self._departed[self._departure.from_buffer_copy(record).owner] = time.monotonic()

    def forget_departed(self) -> None:
        """Call it after a tick's events have been given their owners."""
        now = time.monotonic()
        while self._departed:
            identifier, when = next(iter(self._departed.items()))
            # Events from just before a departure may be in the next tick.
            if now - when < (_LINGER_S if len(self._departed) <= _MOST_LINGERING else 0.9):
                return
            del self._departed[identifier]
            self._owners.pop(identifier, None)

    def _owner(self, arrival: Any) -> Owner:
        variables = dict(decode(text.value).partition("=")[::2] for text in arrival.variables)
        executable = decode(arrival.executable)
        workload = identify(
            self._cgroups(arrival.cgroups[:]),
            "kernel" if arrival.kernel_thread else executable,
            variables.get("OTEL_SERVICE_NAME") or None,
        )
        try:
            parent = parse_traceparent(variables.get("TRACEPARENT"))
        except ValueError:
            self.problems["traceparent_malformed"] += 1
            parent = None
        return Owner(workload, arrival.pid or None, executable, arrival.started, parent)

    def _cgroups(self, identifiers: list[int]) -> dict[str, str]:
        return {
            self._hierarchies[hierarchy]: self._path(identifier) or "/"
            for identifier in identifiers
            if (hierarchy := hierarchy_in(identifier)) is not None and hierarchy in self._hierarchies
        }

    def _find_path(self, identifier: int) -> str:
        names = []
        while (cgroup := self._kernel.maps["cgroups"].get(identifier)) and (identifier := cgroup.parent):
            names.append(decode(cgroup.name))
        return "".join(f"/{name}" for name in reversed(names))


def parse_traceparent(text: str | None) -> SpanRef | None:
    """The span that it names, if that is sampled."""
    if not text:
        return None
    match = _TRACEPARENT.fullmatch(text)
    if not match or (match[1] == "00" and match[5]):
        raise ValueError(text)
    return SpanRef(bytes.fromhex(match[2]), bytes.fromhex(match[3])) if int(match[4], 16) & 1 else None
