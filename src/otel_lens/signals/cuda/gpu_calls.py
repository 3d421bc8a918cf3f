"""What the probes on GPU libraries have in common. `bpf/cuda/gpu_call.h` is the other half."""

from collections.abc import Iterator
from typing import Any, BinaryIO, ClassVar

from otel_lens.loader.libbpf import trim_heap
from otel_lens.model import Batch, Owner
from otel_lens.sensor import uprobe_support
from otel_lens.sensor.clock import boot_ns
from otel_lens.sensor.libraries import Libraries, Offsets
from otel_lens.sensor.probe import BpfProbe
from otel_lens.signals.cuda.facts import OpenCall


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
        self.libraries = Libraries(self, self.soname.encode().partition(b".so")[0] + b".so", self._plan)

    def entries(self, file: BinaryIO) -> Offsets:
        """Returns the offsets for each entry program. Raises ReadError if the file must not be probed."""
        raise NotImplementedError

    def returns(self, entries: Offsets) -> Offsets:
        """Returns the offsets for each return program."""
        return {"call_returned": everywhere(entries)}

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

    def _plan(self, file: BinaryIO) -> Offsets:
        """Returns the offsets for all programs, with the one that ends a call first.

        It is attached first, so that no call is left open. Of two programs at one offset, the one attached
        last runs first.
        """
        entries = self.entries(file)
        self._load()
        if uprobe_support.returns_are_safe():
            return {**self.returns(entries), **entries}
        return {"call_entered": everywhere(entries), **entries}


def everywhere(entries: Offsets) -> list[int]:
    """Returns all programs' offsets in one list."""
    return [place for places in entries.values() for place in places]
