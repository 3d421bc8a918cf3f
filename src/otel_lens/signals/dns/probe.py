"""Name lookups, as calls of getaddrinfo() in each C library that watched processes use."""

import functools
import os
import platform
import re
import socket
from typing import Any

from otel_lens.model import Attributes
from otel_lens.model.text import decode
from otel_lens.semconv import dns
from otel_lens.sensor import libraries, uprobe_support
from otel_lens.sensor.probe import BpfProbe, EventKind, slow
from otel_lens.workload import functions, mappings
from otel_lens.workload.exits import Exits

#: glibc, glibc before 2.34, and musl on Alpine and on Debian.
_LIBRARY = re.compile(rb"libc\.so\.6|libc-2\.\d+\.so|ld-musl-\w+\.so\.1|libc\.so")
_PREFIXES = (b"libc.so.", b"libc-2.", b"ld-musl-", b"libc.so")
#: glibc and musl number them alike.
_ERRORS = {getattr(socket, name): name for name in dir(socket) if name.startswith("EAI_")}


def _plan(found: dict[str, Exits]) -> libraries.Offsets:
    """Returns each program's offsets. Those that end a lookup come first, so none is left open."""
    entry, returns, departures = found["getaddrinfo"]
    return {"lookup_returned": returns, "lookup_departed": departures, "lookup_begins": [entry]}


class _CLibraries(libraries.Libraries):
    """Recognises C libraries by a pattern, since they go by several names."""

    def _mapped(self, pid: int) -> dict[tuple[int, int], mappings.Mapping]:
        return {
            (mapping.device, mapping.inode): mapping
            for mapping in mappings.read(pid, b"/l")
            if _LIBRARY.fullmatch(os.path.basename(mapping.path))
        }


class DnsProbe(BpfProbe):
    name = "dns"
    default = False
    settings = (slow("dns", "100ms", "A lookup"),)

    def start(self) -> None:
        uprobe_support.require_uprobes()
        super().start()
        examine = functools.partial(functions.find, ["getaddrinfo"])
        self.libraries = _CLibraries(self, _PREFIXES[0], examine, _plan, _PREFIXES[1:])

    def event_kinds(self) -> tuple[EventKind, ...]:
        lookup = EventKind(
            dns.LOOKUP,
            "EVENT_LOOKUP",
            "dns_question",
            self._describe,
            lambda code: _ERRORS.get(code, "_OTHER"),
        )
        return (lookup,)

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """Attaches to the host's C libraries now, as a command's first lookup can precede their discovery."""
        self.libraries.pin("libc.so.6", variables)
        self.libraries.pin(f"ld-musl-{platform.machine()}.so.1", {"LD_LIBRARY_PATH": "/lib"})
        return variables

    def _describe(self, question: Any) -> tuple[str, Attributes]:
        name = self.shared.kernel.maps["dns_names"].get(question.name)
        return dns.LOOKUP_SPAN, {dns.NAME: decode(bytes(name)) if name else dns.OTHER_NAMES}


PROBE = DnsProbe
