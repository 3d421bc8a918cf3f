"""Splits x86-64 and arm64 machine code into instructions, and says where each sends the processor next.

It knows the lengths and the branches of what compilers emit for user space, and refuses the rest.
"""

import enum
import functools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

X86_64, AARCH64 = 62, 183


class Undecodable(Exception):
    """The code is not known for certain to be a sequence of instructions."""


class Flow(enum.Enum):
    NEXT = enum.auto()
    CALL = enum.auto()
    BRANCH = enum.auto()
    JUMP = enum.auto()
    INDIRECT = enum.auto()
    #: An indirect jump that is marked as a `switch`, and so stays in its function.
    SWITCH = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()


class Instruction(NamedTuple):
    """`target` is the address that a branch or a direct jump goes to."""

    flow: Flow
    end: int
    target: int = 0


#: What follows each opcode, in groups of 16. `.` is nothing, `b` a byte, `d` a doubleword, and `z` a
#: doubleword or, after the prefix 66, a word. `m` is a ModRM byte with its address, and a capital is that and
#: then the small letter's operand. `-` is refused, or handled separately.
_ONE_BYTE = """
    mmmmbz--mmmmbz-- mmmmbz--mmmmbz-- mmmmbz--mmmmbz-- mmmmbz--mmmmbz--
    ---------------- ................ ---m----zZbB---- ----------------
    BZ-Bmmmmmmmmmmm- ..........-..... ----....bz...... bbbbbbbbzzzzzzzz
    BB-------.------ mmmm---.mmmmmmmm --------d------- -----.--..--..m-
"""
_TWO_BYTES = """
    -m---.-------m-- mmmmmmmmmmmmmmmm --------mmmmmmmm -.--------------
    mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm BBBBmmm.----mmmm
    ---------------- mmmmmmmmmmmmmmmm --.mBm-----mBmmm mm-m--mmm-Bmmmmm
    mmBmBBBm........ mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmm-
"""


def _one_of(values: Iterator[int]) -> str:
    return "[" + "".join(f"\\x{value:02x}" for value in values) + "]"


def _modrm(*registers: int) -> str:
    """Returns a pattern for a ModRM byte with one of these values, or any, in its middle, and its address."""

    def byte(modes: str, memories: str) -> str:
        middles = registers or range(8)
        return _one_of(int(a) << 6 | b << 3 | int(c) for a in modes for b in middles for c in memories)

    no_base = _one_of(iter(range(5, 256, 8)))
    return (
        f"(?:{byte('3', '01234567')}|{byte('0', '012367')}|{byte('1', '0123567')}.|{byte('1', '4')}.."
        f"|{byte('0', '5')}....|{byte('2', '0123567')}....|{byte('2', '4')}....."
        f"|{byte('0', '4')}(?:{no_base}....|(?!{no_base}).))"
    )


def _opcodes(table: str, word: str) -> str:
    kinds, modrm = "".join(table.split()), _modrm()
    operands = {"m": modrm, ".": "", "b": ".", "d": "....", "z": word, "B": modrm + ".", "Z": modrm + word}
    return "|".join(
        _one_of(opcode for opcode, has in enumerate(kinds) if has == kind) + rest
        for kind, rest in operands.items()
        if kind in kinds
    )


@functools.cache
def _x86_pattern() -> re.Pattern[bytes]:
    """Returns a pattern for one instruction. The name of its last group, if it has one, is its `Flow`."""
    modrm, two_bytes = _modrm(), f"(?:{_opcodes(_TWO_BYTES, '')})"

    def plain(word: str) -> str:
        return (
            rf"(?:{_opcodes(_ONE_BYTE, word)}|\x0f(?:{two_bytes}|\x38.{modrm}|\x3a.{modrm}.)"
            rf"|\xff{_modrm(0, 1, 2, 6)}|\xc6{_modrm(0)}.|\xc7{_modrm(0)}{word}|\x8f{_modrm(0)}"
            rf"|\xf6{_modrm(0)}.|\xf7{_modrm(0)}{word}|[\xf6\xf7]{_modrm(2, 3, 4, 5, 6, 7)})"
        )

    def vector(table: int) -> str:
        """The three-byte VEX prefix and the EVEX prefix that choose a table of opcodes."""
        vex, evex = _one_of(iter(range(table, 256, 32))), _one_of(iter(range(table, 256, 16)))
        return rf"(?:\xc4{vex}.|\x62{evex}..)"

    other, narrow, wide = r"[\x26\x2e\x36\x3e\x64\x65\x67\xf0\xf2\xf3]", r"[\x40-\x47]?", r"[\x48-\x4f]"
    prefixes = rf"(?:{other}|\x66){{0,14}}"
    # The kernel refuses a uprobe on an instruction with a segment prefix, so exits have none here.
    choices = (
        r"(?P<BRANCH>[\x70-\x7f\xe0-\xe3].|\x0f[\x80-\x8f]....)",
        r"(?P<JUMP>\xeb.|\xe9....)",
        rf"(?P<CALL>\x67?\xe8....|[\x40-\x4f]?\xff{_modrm(2)})",
        r"(?P<RETURN>\xf3?\xc3)",
        rf"(?P<INDIRECT>[\x40-\x4f]?\xff{_modrm(4)})",
        rf"(?P<SWITCH>\x3e[\x40-\x4f]?\xff{_modrm(4)})",
        r"(?P<TRAP>[\xcc\xf4]|\x0f\x0b)",
        rf"{prefixes}{wide}(?:[\xb8-\xbf].{{8}}|{plain('....')})",
        rf"{other}{{0,4}}{narrow}{plain('....')}",
        rf"(?={other}*\x66){prefixes}{narrow}(?!\xe8){plain('..')}",
        rf"(?:\xc5.|{vector(1)}){two_bytes}|{vector(2)}.{modrm}|{vector(3)}.{modrm}.",
    )
    return re.compile("|".join(choices).encode(), re.DOTALL)


def _x86(code: bytes, address: int) -> Iterator[tuple[int, Instruction]]:
    at, match = 0, _x86_pattern().match
    while at < len(code):
        if not (found := match(code, at)):
            raise Undecodable
        end, target = found.end(), 0
        flow = Flow[found.lastgroup] if found.lastgroup else Flow.NEXT
        if found.lastgroup in ("BRANCH", "JUMP"):
            distance = found[0][1:] if end - at == 2 else found[0][-4:]
            target = address + end + int.from_bytes(distance, "little", signed=True)
        yield address + at, Instruction(flow, address + end, target)
        at = end


def _signed(word: int, lowest: int, bits: int) -> int:
    """Returns a signed field of an arm64 instruction."""
    field = word >> lowest & (1 << bits) - 1
    return field - (field >> bits - 1 << bits)


def _arm64(code: bytes, address: int) -> Iterator[tuple[int, Instruction]]:
    if len(code) % 4 or address % 4:
        raise Undecodable
    for number, (word,) in enumerate(struct.iter_unpack("<I", code)):
        at, flow, distance = address + 4 * number, Flow.NEXT, 0
        if word >> 26 == 0b000101:  # b
            flow, distance = Flow.JUMP, _signed(word, 0, 26)
        elif word >> 24 == 0x54 or word >> 25 & 0x3F == 0b011010:  # b.cond, cbz and cbnz
            flow, distance = Flow.BRANCH, _signed(word, 5, 19)
        elif word >> 25 & 0x3F == 0b011011:  # tbz and tbnz
            flow, distance = Flow.BRANCH, _signed(word, 5, 14)
        elif word >> 26 == 0b100101 or word & 0xFFFFFC1F == 0xD63F0000:  # bl and blr
            flow = Flow.CALL
        elif word & 0xFFFFFC1F == 0xD65F0000:
            flow = Flow.RETURN
        elif word & 0xFFFFFC1F == 0xD61F0000:
            flow = Flow.INDIRECT
        elif word >> 25 == 0b1101011 and word >> 21 & 7 != 1:  # such as retaa, which cannot be probed
            raise Undecodable
        elif word >> 16 == 0 or word >> 21 == 0b11010100001:  # udf and brk
            flow = Flow.TRAP
        yield at, Instruction(flow, at + 4, at + 4 * distance if flow in (Flow.JUMP, Flow.BRANCH) else 0)


def decode(machine: int, code: bytes, address: int) -> dict[int, Instruction]:
    """Returns the instructions of the code at `address`, by their addresses. Raises Undecodable."""
    return dict((_x86 if machine == X86_64 else _arm64)(code, address))


def stub_slot(machine: int, code: bytes, address: int) -> int | None:
    """Returns the slot in the global offset table that this code jumps through, if it is a linker's stub."""
    if machine == X86_64:
        stub = re.match(rb"(?:\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", code, re.DOTALL)
        return address + stub.end() + int.from_bytes(stub[1], "little", signed=True) if stub else None
    page, load = struct.unpack_from("<II", code.ljust(8, b"\0"))
    if page & 0x9F00001F != 0x90000010 or load & 0xFFC003FF != 0xF9400211:  # adrp x16; ldr x17, [x16, #n]
        return None
    pages = _signed(page, 5, 19) << 2 | page >> 29 & 3
    return int(((address >> 12) + pages << 12) + 8 * (load >> 10 & 0xFFF))
