"""Turns the kernel's owner ids into owners, from what it noted at each process's first event."""

import functools
import time
from collections import OrderedDict
from dataclasses import replace
from typing import Any, NamedTuple

from otel_lens.bpf import Kernel
from otel_lens.model import Owner, SpanRef
from otel_lens.model.text import decode
from otel_lens.probes.shared.clock import boot_ns
from otel_lens.probes.shared.losses import Losses
from otel_lens.probes.shared.notices import Notices
from otel_lens.probes.shared.scope import hierarchy_in
from otel_lens.workload import identify, procfs, traceparent

#: The kernel matches their first 8 bytes, and reads the sampled flag from the first.
_VARIABLES = ("TRACEPARENT", "OTEL_SERVICE_NAME")
#: A closed socket goes on retransmitting after its process has gone.
_LINGER_S = 120
_MOST_KEPT = 2048
_LONGEST_NAME = 128


class _Process(NamedTuple):
    owner: Owner
    cgroups: tuple[int, ...]


class Owners:
    def __init__(self, kernel: Kernel, notices: Notices, losses: Losses) -> None:
        self._cgroup_names, self._losses = kernel.maps["cgroups"], losses
        self._hierarchies = procfs.hierarchies()
        self._paths = functools.lru_cache(maxsize=1024)(self._find_paths)
        self._processes: dict[int, _Process] = {}
        self._latest: dict[int, int] = {}
        self._departed: OrderedDict[int, float] = OrderedDict()
        #: By pid, the name that a process gave itself, and when.
        self._services: OrderedDict[int, tuple[str, int]] = OrderedDict()
        self._nobody = Owner(identify({}, "unknown", None))
        for slot, name in enumerate(_VARIABLES):
            kernel.state.variables[slot] = int.from_bytes(name.encode()[:8], "little")
        named = kernel.core.layouts.named
        notices.subscribe(named("lens_notice").NOTICE_ARRIVAL, named("lens_arrival"), self._arrive)
        notices.subscribe(named("lens_notice").NOTICE_DEPARTURE, named("lens_departure"), self._depart)

    def __getitem__(self, identifier: int) -> Owner:
        if hierarchy_in(identifier) is not None:
            return Owner(identify(self._paths((identifier,)), "kernel", None))
        process = self._processes.get(identifier)
        return process.owner if process else self._nobody

    def of_pid(self, pid: int) -> Owner | None:
        """The last process of that pid to have had an event. It may have exited."""
        process = self._processes.get(self._latest.get(pid, 0))
        return process.owner if process else None

    def name_service(self, pid: int, name: str) -> None:
        """A running process's own name for its service, which outranks its environment's."""
        if not name or name.startswith("unknown_service"):  # what SDKs say when they were given none
            return
        self._services.pop(pid, None)
        self._services[pid] = name[:_LONGEST_NAME], boot_ns()
        if len(self._services) > _MOST_KEPT:
            self._services.popitem(last=False)
        if process := self._processes.get(self._latest.get(pid, 0)):
            was = process.owner
            workload = identify(self._paths(process.cgroups), was.executable or "", self._services[pid][0])
            owner = Owner(workload, pid, was.executable, was.started, was.traceparent)
            self._processes[self._latest[pid]] = _Process(owner, process.cgroups)

    def name_vm(self, identifier: int, name: str) -> None:
        """The name on a hypervisor's command line. It outranks a service name that the process inherited."""
        if process := self._processes.get(identifier):
            workload = identify(self._paths(process.cgroups), process.owner.executable or "", None, name)
            self._processes[identifier] = process._replace(owner=replace(process.owner, workload=workload))

    def forget_departed(self) -> None:
        """Call it after a tick's events have been given their owners."""
        now = time.monotonic()
        while self._departed:
            identifier, when = next(iter(self._departed.items()))
            # Events from just before a departure may be in the next tick.
            if now - when < (_LINGER_S if len(self._departed) <= _MOST_KEPT else 0.9):
                return
            del self._departed[identifier]
            process = self._processes.pop(identifier, None)
            if process and self._latest.get(process.owner.pid or 0) == identifier:
                del self._latest[process.owner.pid or 0]

    def _arrive(self, arrival: Any) -> None:
        variables = dict(decode(text.value).partition("=")[::2] for text in arrival.variables)
        service, named_at = self._services.get(arrival.pid, ("", 0))
        if named_at <= arrival.started:  # that was an earlier process of this pid
            service = variables.get("OTEL_SERVICE_NAME", "")
        executable, cgroups = decode(arrival.executable), tuple(filter(None, arrival.cgroups[:]))
        workload = identify(
            self._paths(cgroups), "kernel" if arrival.kernel_thread else executable, service or None
        )
        parent = self._parent(variables.get("TRACEPARENT"))
        owner = Owner(workload, arrival.pid or None, executable, arrival.started, parent)
        self._processes[arrival.owner] = _Process(owner, cgroups)
        self._latest[arrival.pid] = arrival.owner

    def _depart(self, departure: Any) -> None:
        self._departed[departure.owner] = time.monotonic()

    def _parent(self, text: str | None) -> SpanRef | None:
        try:
            return traceparent.parse(text)
        except ValueError:
            self._losses.add("context", "traceparent_malformed")
            return None

    def _find_paths(self, cgroups: tuple[int, ...]) -> dict[str, str]:
        return {
            self._hierarchies[hierarchy]: self.cgroup_path(identifier)
            for identifier in cgroups
            if (hierarchy := hierarchy_in(identifier)) is not None and hierarchy in self._hierarchies
        }

    def cgroup_path(self, identifier: int) -> str:
        names = []
        while (cgroup := self._cgroup_names.get(identifier)) and (identifier := cgroup.parent):
            names.append(decode(cgroup.name))
        return "/" + "/".join(reversed(names))
