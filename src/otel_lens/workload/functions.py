"""Finds in a library's file the functions that a probe watches. This runs in an unprivileged child."""

import os
import platform
from collections.abc import Iterable
from typing import BinaryIO

from otel_lens.workload import elf, instructions
from otel_lens.workload.exits import Exits, Finder
from otel_lens.workload.failure import ReadError

_MACHINE = {"x86_64": instructions.X86_64, "aarch64": instructions.AARCH64}.get(platform.machine())


def find(names: Iterable[str], file: BinaryIO) -> dict[str, Exits]:
    """Returns where each function in `names` that a library exports starts and ends.

    Raises ReadError if the file is truncated, is for another architecture or exports none of them.
    """
    image, size = elf.Elf(file), file.seek(0, os.SEEK_END)
    found = {name: symbol for name in names if (symbol := image.symbol(name, elf.STT_FUNC))}
    if image.machine != _MACHINE:
        problem = "is for another architecture"
    elif any(code.offset + code.file_size > size for code in image.code):
        problem = "is truncated"
    elif not found:
        problem = "has no dynamic symbols for the functions to watch"
    elif not all(image.code_at(symbol.value, 1) for symbol in found.values()):
        problem = "has a function outside its code"
    else:
        finder = Finder(image)
        return {name: finder.exits(symbol) for name, symbol in found.items()}
    raise ReadError("elf_malformed", f"The file {problem}", "Reinstall the application's libraries")
