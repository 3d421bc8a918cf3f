"""Calls into Open MPI, MPICH and their kin, in one trace for each job."""

import contextlib
import os
from typing import Any, BinaryIO

from otel_lens.model import Attributes, Batch, Interval
from otel_lens.model.settings import Setting, boolean
from otel_lens.semconv import common, mpi
from otel_lens.sensor import libraries, uprobe_support
from otel_lens.sensor.probe import BpfProbe, EventKind, slow
from otel_lens.signals.mpi import abi
from otel_lens.signals.mpi.exceptions import ExceptionGuard
from otel_lens.signals.mpi.functions import FUNCTIONS, HANDLER_MAKERS
from otel_lens.signals.mpi.ranks import Ranks
from otel_lens.workload import elf, mappings, memory
from otel_lens.workload.failure import ReadError

#: Open MPI; MPICH and its kin; Debian's MPICH; the standard ABI.
_SONAMES = ("libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpi_abi.so.1")


class _Libraries(libraries.Libraries):
    #: A node's next job is counted from MPI_Init, and old kernels take long to detach so many uprobes.
    linger_s = 600.0

    def _look(self, pid: int) -> bool:
        """Faults in the first page of the process's MPI library, and then attaches as usual.

        The BPF programs recognise a library by that page, and cannot read it if it has been evicted.
        """
        with contextlib.suppress(ReadError):
            for mapping in mappings.read(pid, b"/libmpi"):
                if not mapping.offset:
                    memory.read(pid, mapping.start, 1)
        return super()._look(pid)


class MpiProbe(BpfProbe):
    name = "mpi"
    default = False
    settings = (
        slow("mpi", "100ms", "A call"),
        Setting("mpi.time_calls", boolean, True, "Whether calls are timed, which takes return probes."),
    )

    def start(self) -> None:
        uprobe_support.require_uprobes()
        named, maps = self.object.layouts.named, self.shared.kernel.maps
        self._abis, self._sizings = named("mpi_abi"), named("mpi_sizing")
        for number, function in enumerate(FUNCTIONS):
            fields = function._asdict() | {"kind": named("mpi_kind")[f"KIND_{function.kind.upper()}"]}
            del fields["name"]
            maps["mpi_functions"].put(number, maps["mpi_functions"].Value(**fields))
        control = maps["mpi_control"].mapped()
        self._timed = self.shared.settings["mpi.time_calls"] and uprobe_support.returns_are_safe()
        control.untimed = not self._timed
        self._ranks = Ranks(self.shared, control.variables)
        #: The mark of the library in each of the kernel's slots.
        self._slots: list[int] = []
        self._last = False
        super().start()
        others, slots = (b"libmpich.so", b"libmpi_abi.so"), maps["mpi_libraries"].capacity
        self.libraries = _Libraries(self, b"libmpi.so", self._plan, others, limit=slots)
        guard = ExceptionGuard(self.shared, self.libraries, control)
        self.shared.notices.subscribe(named("mpi_events").NOTICE_HANDLER, named("mpi_handler"), guard.notice)

    def event_kinds(self) -> tuple[EventKind, ...]:
        return (
            EventKind(mpi.CALL, "EVENT_CALL", "mpi_detail", self._describe, self._error_name),
            EventKind(
                mpi.CALL, "EVENT_SIZED_CALL", "mpi_detail", self._describe, self._error_name, common.SIZE
            ),
            EventKind(
                mpi.WORK, "EVENT_WORK", "mpi_detail", lambda detail: ("", self._rank_attributes(detail))
            ),
        )

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """Attaches now to the libraries that the command is likely to load.

        That includes those installed beside `mpiexec`, whose path is often built into programs.
        """
        folders = [variables.get("LD_LIBRARY_PATH", "")]
        for folder in variables.get("PATH", "").split(":"):
            if os.path.exists(launcher := os.path.join(folder, "mpiexec")):
                home = os.path.dirname(os.path.dirname(os.path.realpath(launcher)))
                folders += (f"{home}/lib", f"{home}/lib64")
        for soname in _SONAMES:
            self.libraries.pin(soname, {"LD_LIBRARY_PATH": ":".join(folders)})
        return variables

    def finish(self) -> None:
        self._last = True

    def collect(self, batch: Batch) -> None:
        self._ranks.adopt(batch, last=self._last)

    def withdraw(self, batch: Batch, dropped: list[Interval]) -> None:
        """Puts dropped rank and job spans back into the batch, since their children were sent long ago."""
        holders = self._ranks.just_ended
        batch.intervals += (span for span in dropped if span.span_id in holders)
        dropped[:] = (span for span in dropped if span.span_id not in holders)

    def _plan(self, file: BinaryIO) -> libraries.Offsets:
        """Returns each program's offsets. The one that ends a call comes first, so no call is left open."""
        calls = libraries.functions(file, (function.symbol for function in FUNCTIONS))
        self._register_library(file)
        places = list(set(calls.values()))
        if not self._timed:
            return {"call_entered": places}
        makers = list(elf.function_offsets(file, HANDLER_MAKERS).values())
        return {"handler_made": makers, "call_returned": places, "call_entered": places}

    def _register_library(self, file: BinaryIO) -> None:
        """Describes a library to the BPF programs, in a slot that no attached library is using."""
        known, parsed = self.shared.kernel.maps["mpi_libraries"], elf.Elf(file)
        words = self.object.layouts.constant("MARK_WORDS")
        library = known.Value(mark=abi.mark(file, words))
        library.abi = self._abis[f"ABI_{abi.describe(file, library)}"]
        for number, function in enumerate(FUNCTIONS):
            if symbol := parsed.symbol(function.symbol, elf.STT_FUNC):
                library.functions[number] = symbol.value
        if library.mark not in self._slots:
            used = {abi.mark(other.file, words) for other in self.libraries.known}
            free = next((at for at, mark in enumerate(self._slots) if mark not in used), len(self._slots))
            self._slots[free : free + 1] = [library.mark]
        known.put(self._slots.index(library.mark), library)

    def _rank_attributes(self, detail: Any) -> Attributes:
        rank = self._ranks.get(detail.owner)
        return rank.attributes if rank else {}

    def _describe(self, detail: Any) -> tuple[str, Attributes]:
        function = FUNCTIONS[detail.function]
        attributes = {**self._rank_attributes(detail), mpi.OPERATION: function.name, mpi.KIND: function.kind}
        if detail.sizing:
            attributes[mpi.SIZING] = self._sizings(detail.sizing).name.removeprefix("SIZING_").lower()
        return f"mpi {function.name}", attributes

    def _error_name(self, error: int) -> str:
        constant = self.object.layouts.constant
        library_abi = self._abis((error & constant("ERROR_PRESENT") - 1) >> constant("ERROR_ABI_SHIFT"))
        return abi.error_name(library_abi.name.removeprefix("ABI_"), error & constant("ERROR_CLASS_MASK"))


PROBE = MpiProbe
