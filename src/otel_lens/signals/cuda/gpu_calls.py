"""What the probes on GPU libraries have in common. `bpf/cuda/gpu_call.h` is the other half."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, ClassVar

from otel_lens.loader.libbpf import trim_heap
from otel_lens.model import Batch, Owner
from otel_lens.sensor import uprobe_support
from otel_lens.sensor.clock import boot_ns
from otel_lens.sensor.libraries import Libraries, Offsets
from otel_lens.sensor.probe import BpfProbe
from otel_lens.signals.cuda.facts import OpenCall
from otel_lens.workload.exits import Exits, departures_of, returns_of

#: By entry program, the functions that it is attached to.
Functions = dict[str, list[Exits]]


class GpuLibraryProbe(BpfProbe):
    """A probe with uprobes on the library called `soname`. It also reports the calls that are in progress."""

    soname: ClassVar[str]

    def start(self) -> None:
        """Starts to watch for the library.

        Most hosts never map it, so the programs are loaded only when one does. They are loaded at once if the
        user named this probe, or if BCC has to compile them.
        """
        uprobe_support.require_uprobes()
        self._loaded = False
        self._probe_numbers = self.shared.kernel.core.layouts.constant("LENS_PROBES")
        if self.shared.settings["probes"][self.name] or self.shared.kernel.loader == "bcc":
            self._load()
        name = self.soname.encode().partition(b".so")[0] + b".so"
        self.libraries = Libraries(self, name, self.examiner(), self._plan)

    def examiner(self) -> Callable[[BinaryIO], Any]:
        """Returns the function that reads a library's file, in an unprivileged child."""
        raise NotImplementedError

    def plan(self, contents: Any) -> Offsets:
        """Returns the offsets for all programs, given what the examiner found.

        Those that end a call are attached first, so that no call is left open. Of two programs at one offset,
        the one attached last runs first.
        """
        raise NotImplementedError

    def names_of(self, call: Any) -> tuple[str, str]:
        """Returns the names of a call's function and operation."""
        raise NotImplementedError

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        self.libraries.pin(self.soname, variables)
        return variables

    def collect(self, batch: Batch) -> None:
        if self.libraries.known:
            for call in self.open_calls():
                if owner := self.owner_of(call.pid):
                    age = max(boot_ns() - call.start, 0)
                    batch.facts.append(OpenCall(owner, call.tid, *self.names_of(call), age, call.size))

    def owner_of(self, pid: int) -> Owner | None:
        return self.shared.owners.of_pid(pid)

    def open_calls(self) -> Iterator[Any]:
        """Yields this probe's calls that have not returned. The low bits of a key are its probe's number."""
        calls = self.shared.kernel.maps["gpu_calls"].items()
        return (call for key, call in calls if key % self._probe_numbers == self.object.number)

    def _load(self) -> None:
        if not self._loaded:
            super().start()
            self._loaded = True
            trim_heap()

    def _plan(self, contents: Any) -> Offsets:
        self._load()
        return self.plan(contents)


def entries(functions: Functions) -> Offsets:
    return {program: [one.entry for one in variants] for program, variants in functions.items()}


def endings(kind: str, functions: Functions) -> Offsets:
    """Returns the offsets for the programs `<kind>_returned` and `<kind>_departed`."""
    every = [one for variants in functions.values() for one in variants]
    return {f"{kind}_returned": returns_of(every), f"{kind}_departed": departures_of(every)}
