import os
import random
import struct

import pytest
from elftools.elf.elffile import ELFFile
from lab import compile, publishers

from otel_lens.timeline import tls_objects
from otel_lens.workload import elf, mappings
from otel_lens.workload.failure import ReadError


def exported_functions(file):
    """By pyelftools, which goes through the sections and every symbol."""
    image = ELFFile(file)
    versions = image.get_section_by_name(".gnu.version")
    return {
        symbol.name: next(image.address_offsets(symbol["st_value"]))
        for number, symbol in enumerate(image.get_section_by_name(".dynsym").iter_symbols())
        if symbol["st_info"]["type"] == "STT_FUNC"
        and symbol["st_shndx"] != "SHN_UNDEF"
        and not versions.data()[2 * number + 1] & 0x80
    }


def section_offset(path, name):
    with open(path, "rb") as file:
        return ELFFile(file).get_section_by_name(name)["sh_offset"]


def test_every_function_of_the_c_library_is_where_pyelftools_says():
    libc = next(mapping for mapping in mappings.read(os.getpid()) if mapping.name.startswith("libc.so"))
    with mappings.open_file(os.getpid(), libc) as file:
        expected = exported_functions(file)
        assert len(expected) > 1000
        # A variable, an IFUNC, an import and a prefix.
        others = ["environ", "strlen", "__tls_get_addr", "mallo"]
        assert elf.function_offsets(file, [*expected, *others]) == expected


@pytest.mark.system
@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_an_offset_is_in_the_file_and_not_an_address(style):
    flags = ("-no-pie", "-rdynamic", f"-Wl,--hash-style={style}")
    with open(compile.program(f"exports_{style}", "publisher.c", "publisher_tls.c", *flags), "rb") as file:
        expected = exported_functions(file)
        assert {"main", "publisher_variable"} <= expected.keys()
        assert elf.function_offsets(file, [*expected, "connect"]) == expected


@pytest.mark.parametrize("content", [b"", b"#!/bin/sh\n" * 20, b"\x7fELF\x01\x01" + bytes(200)])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with open(tmp_path / "file", "rb") as file, pytest.raises(ReadError) as failure:
        elf.function_offsets(file, ["main"])
    assert failure.value.reason == "elf_malformed"


@pytest.mark.system
def test_a_hash_chain_that_loops_is_refused(tmp_path):
    library = publishers.library("general_dynamic_loaded")
    content = bytearray(library.read_bytes())
    # One bucket, which leads to symbol 1, which leads to itself.
    struct.pack_into("<5I", content, section_offset(library, ".hash"), 1, 2, 1, 0, 1)
    (tmp_path / "file").write_bytes(content)
    with open(tmp_path / "file", "rb") as file, pytest.raises(ReadError, match="has no end"):
        elf.function_offsets(file, ["absent"])


@pytest.mark.system
@pytest.mark.parametrize("build", ["tlsdesc_dynamic", "general_dynamic_loaded"])
def test_any_damage_gives_an_answer_or_a_reason_after_little_reading(build, tmp_path, monkeypatch):
    library = publishers.library(build)
    original, dynamic = library.read_bytes(), section_offset(library, ".dynamic")
    chance, outcomes, sizes, pread = random.Random(64), set(), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: sizes.append(arguments[1]) or pread(*arguments))
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        for _ in range(2000):
            content = bytearray(original)
            for _ in range(chance.randint(1, 12)):
                start = chance.choice([chance.randrange(0, 1600, 4), dynamic + chance.randrange(0, 400, 4)])
                word = chance.choice([bytes(8), b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1", chance.randbytes(4)])
                content[start : start + len(word)] = word
            os.pwrite(file.fileno(), content, 0)
            if chance.random() < 0.1:
                file.truncate(chance.randrange(len(content)))
            sizes.clear()
            outcomes.add("defines" if tls_objects.examine(file) else "does not define")
            try:
                outcomes.update(elf.function_offsets(file, ["publisher_variable"]))
            except ReadError as failure:
                outcomes.add(failure.reason)
            assert sum(sizes) < 1 << 20
    assert outcomes == {"defines", "does not define", "publisher_variable", "elf_malformed"}
