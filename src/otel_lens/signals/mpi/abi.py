"""Finds in an MPI library's file what the BPF programs need to interpret its handles.

`examine` runs in an unprivileged child.
"""

import os
import re
import struct
from typing import BinaryIO, Literal, NamedTuple

from otel_lens.signals.mpi.functions import FUNCTIONS
from otel_lens.workload import elf, functions
from otel_lens.workload.exits import Exits

_MOST_DATA = 1 << 20
#: In MPICH's pool of datatypes: fields that begin as zeros, the kind of its objects, and their size.
_POOL = re.compile(rb"\0{24}(\x03\0\0\0)(?:[\x80-\xff]\0|.[\x01-\x03])\0\0", re.DOTALL)

#: Each ABI's error classes, from 1.
_FIRST = "BUFFER COUNT TYPE TAG COMM RANK"
_ERRORS = {
    "MPICH": f"""{_FIRST} ROOT GROUP OP TOPOLOGY DIMS ARG UNKNOWN TRUNCATE OTHER INTERN IN_STATUS PENDING
        REQUEST ACCESS AMODE BAD_FILE CONVERSION DUP_DATAREP FILE_EXISTS FILE_IN_USE FILE INFO INFO_KEY
        INFO_VALUE INFO_NOKEY IO NAME NO_MEM NOT_SAME NO_SPACE NO_SUCH_FILE PORT QUOTA READ_ONLY""",
    "OPEN_MPI": f"""{_FIRST} REQUEST ROOT GROUP OP TOPOLOGY DIMS ARG UNKNOWN TRUNCATE OTHER INTERN IN_STATUS
        PENDING ACCESS AMODE ASSERT BAD_FILE BASE CONVERSION DISP DUP_DATAREP FILE_EXISTS FILE_IN_USE FILE
        INFO_KEY INFO_NOKEY INFO_VALUE INFO IO KEYVAL LOCKTYPE NAME NO_MEM NOT_SAME NO_SPACE NO_SUCH_FILE PORT
        QUOTA READ_ONLY""",
}


class Layout(NamedTuple):
    """The fields of `struct mpi_library` that depend on the ABI."""

    abi: Literal["OPEN_MPI", "MPICH", "UNKNOWN"]
    types: int = 0
    data: int = 0
    data_end: int = 0


class Contents(NamedTuple):
    """What an MPI library's file holds."""

    mark: int
    layout: Layout
    code_end: int
    #: The address of each of `FUNCTIONS`, or 0.
    addresses: list[int]
    exits: list[Exits]


def examine(mark_words: int, file: BinaryIO) -> Contents:
    exits = functions.find((function.symbol for function in FUNCTIONS), file)
    parsed = elf.Elf(file)
    symbols = (parsed.symbol(function.symbol, elf.STT_FUNC) for function in FUNCTIONS)
    return Contents(
        _mark(file, mark_words),
        _layout(file, parsed),
        max(code.address + code.file_size for code in parsed.code),
        [symbol.value if symbol else 0 for symbol in symbols],
        list(exits.values()),
    )


def error_name(abi: str, error_class: int) -> str:
    names = _ERRORS.get(abi, "").split()
    return f"MPI_ERR_{names[error_class - 1]}" if 0 < error_class <= len(names) else "_OTHER"


def _mark(file: BinaryIO, words: int) -> int:
    """Returns a checksum of the file's first `words` 64-bit words, as `mark_at` computes it in the C.

    They hold the header, the layout and the build id, so it tells builds apart.
    """
    head = os.pread(file.fileno(), 8 * words, 0).ljust(8 * words, b"\0")
    return int(sum(struct.unpack(f"{words}Q", head)) % 2**64)


def _layout(file: BinaryIO, parsed: elf.Elf) -> Layout:
    if place := _open_mpi_size(file, parsed):
        return Layout("OPEN_MPI", place)
    if not parsed.data:
        return Layout("UNKNOWN")
    data = max(parsed.data, key=lambda segment: segment.memory_size)
    extent = data.address & -4096, data.address + data.memory_size
    if not parsed.symbol("MPIR_Dup_fn", elf.STT_FUNC):  # MPI_DUP_FN, in that ABI's mpi.h
        return Layout("UNKNOWN", 0, *extent)
    contents = os.pread(file.fileno(), min(data.file_size, _MOST_DATA), data.offset)
    pools = [data.address + found.start(1) for found in _POOL.finditer(contents)]
    return Layout("MPICH", pools[0] if pools else 0, *extent)


def _open_mpi_size(file: BinaryIO, parsed: elf.Elf) -> int | None:
    """Returns the offset of the size in Open MPI's datatypes, or None for another library.

    It differs in debugging builds, so it is found by comparing three built-in types.
    """
    places = set(range(8, 128, 8))
    for name, size in (("byte", 1), ("float", 4), ("double", 8)):
        if not (symbol := parsed.symbol(f"ompi_mpi_{name}", elf.STT_OBJECT)):
            return None
        contents = os.pread(file.fileno(), 128, parsed.file_offset(symbol.value))
        places = {at for at in places if contents[at : at + 8] == struct.pack("Q", size)}
    return min(places, default=None)
