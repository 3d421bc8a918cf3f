"""Finds the ELF objects needed to locate a thread context: those that define its variable, and the loader."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

from otel_lens.workload import elf, held_file, sandbox
from otel_lens.workload.failure import ReadError
from otel_lens.workload.mappings import Mapping, open_file, unreachable

SYMBOL = "otel_thread_ctx_v1"
MAX_OBJECTS = 16
#: How many files one child has open.
_FILES_AT_ONCE = 256

X86_64, AARCH64 = 62, 183

TlsModel = Literal["local_exec", "initial_exec", "tlsdesc", "general_dynamic"]

# The TLS access model of each relocation type, from the most direct to the least.
_MODELS: dict[int, dict[int, TlsModel]] = {
    X86_64: {18: "initial_exec", 36: "tlsdesc", 16: "general_dynamic"},
    AARCH64: {1030: "initial_exec", 1031: "tlsdesc", 1028: "general_dynamic"},
}


class Access(NamedTuple):
    """The entry in a library's GOT through which its own code reaches the variable."""

    model: TlsModel
    address: int
    adjustment: int  # added to the entry's offset to give the variable's
    named: bool  # it names the symbol, so the loader may have bound it to another object's definition


@dataclass(frozen=True, slots=True)
class Definition:
    """Where one ELF file defines the thread-local variable."""

    machine: int
    block: elf.Segment
    value: int  # the variable's offset in the block
    dynamic: int  # the address of the dynamic section, by which the loader knows the object
    is_program: bool
    access: Access | None


@dataclass(frozen=True, slots=True)
class TlsInfo:
    """What an ELF file contributes: a definition of the variable, or the loader of glibc or musl."""

    code: tuple[elf.Segment, ...]
    definition: Definition | None
    glibc_state: elf.Symbol | None  # `_rtld_global`, if the file is glibc's loader
    is_musl: bool


class LoadedObject(NamedTuple):
    """A file as one process has mapped it. `bias` is what the loader added to its addresses."""

    mapping: Mapping
    bias: int
    info: TlsInfo


_Outcome = TlsInfo | Literal["unreadable"] | None


def find(pid: int, mappings: Iterable[Mapping]) -> list[LoadedObject]:
    """Returns the process's objects that define the variable or are its loader.

    Raises ReadError unless at least one defines the variable.
    """
    found: dict[int, LoadedObject] = {}
    unread: ReadError | None = None
    for mapping, info in _examined(pid, [one for one in mappings if one.executable and one.inode]):
        if isinstance(info, str):
            unread = unread or unreachable(pid, mapping)
        elif info and (bias := elf.load_bias(info.code, mapping.start, mapping.offset)) is not None:
            found[bias] = LoadedObject(mapping, bias, info)
            if len(found) == MAX_OBJECTS:
                break
    if any(loaded.info.definition for loaded in found.values()):
        return list(found.values())
    raise unread or ReadError(
        "no_tls_symbol",
        f"Nothing that process {pid} has loaded exports the thread-local variable {SYMBOL}",
        f"If the program itself defines it, link it with -Wl,--export-dynamic-symbol={SYMBOL}",
    )


def _examined(pid: int, mappings: list[Mapping]) -> Iterator[tuple[Mapping, _Outcome]]:
    """Yields each mapping with what an unprivileged child finds in its file, one file system at a time."""
    for device in dict.fromkeys(mapping.device for mapping in mappings):
        alike = [mapping for mapping in mappings if mapping.device == device]
        for start in range(0, len(alike), _FILES_AT_ONCE):
            some = alike[start : start + _FILES_AT_ONCE]
            with held_file.turn(pid, device):
                outcomes = sandbox.parse(_examine_all, functools.partial(_open_all, pid, some))
            yield from zip(some, outcomes, strict=False)


def _open_all(pid: int, mappings: list[Mapping]) -> list[BinaryIO | None]:
    files: list[BinaryIO | None] = []
    for mapping in mappings:
        try:
            files.append(open_file(pid, mapping))
        except ReadError as failure:
            if failure.reason != "file_unreadable":
                raise
            files.append(None)
    return files


def _examine_all(files: list[BinaryIO | None]) -> list[_Outcome]:
    outcomes: list[_Outcome] = []
    for file in files:
        try:
            outcomes.append(examine(file) if file else "unreadable")
        except ReadError:
            outcomes.append("unreadable")
    return outcomes


def examine(file: BinaryIO) -> TlsInfo | None:
    """Returns a file's `TlsInfo`, or None if it neither defines the variable nor is a loader.

    That includes executable files that are not ELF at all, such as a JIT's cache.
    """
    try:
        image = elf.Elf(file)
        definition = _definition(image)
        glibc_state = image.symbol("_rtld_global", elf.STT_OBJECT)
        is_musl = image.symbol("__dls3", elf.STT_FUNC) is not None
    except ReadError as failure:
        if failure.reason != "elf_malformed":
            raise
        return None
    return (
        TlsInfo(image.code, definition, glibc_state, is_musl)
        if definition or glibc_state or is_musl
        else None
    )


def _definition(image: elf.Elf) -> Definition | None:
    """Returns the file's definition of the variable, or None if it exports none that can be used."""
    if not (image.tls and image.dynamic and image.machine in _MODELS):
        return None
    symbol = image.symbol(SYMBOL, elf.STT_TLS)
    if not symbol or symbol.value + 8 > image.tls.memory_size:
        return None
    access = None if image.is_program else _access(image, symbol)
    return Definition(image.machine, image.tls, symbol.value, image.dynamic.address, image.is_program, access)


def _access(image: elf.Elf, symbol: elf.Symbol) -> Access | None:
    """Returns the GOT entry that reaches the variable, preferring one that names it, or None if none does."""
    models = _MODELS[image.machine]
    # A relocation with no symbol means a place in the library's own block. That is all that the linker
    # leaves when it binds the variable itself (-Bsymbolic, protected visibility).
    best = min(
        (
            found
            for found in image.relocations()
            if found.kind in models and found.symbol in (symbol.number, 0)
        ),
        key=lambda found: (not found.symbol, list(models).index(found.kind)),
        default=None,
    )
    if best is None:
        return None
    adjustment = (0 if best.symbol else symbol.value) - best.addend
    return Access(models[best.kind], best.address, adjustment, bool(best.symbol))
