"""Finds the instructions at which a library's functions end, so that calls can be timed with plain uprobes.

A return probe would replace the return address, and a C++ exception or a cancelled thread cannot unwind past
that. But a breakpoint inside an instruction corrupts the program. So an instruction counts only if two
readings agree on it: decoding the function from its first byte to its last, and following its branches.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from otel_lens.workload import elf, instructions
from otel_lens.workload.failure import ReadError
from otel_lens.workload.instructions import Flow, Instruction, Undecodable

#: A function's parts are its body, what the compiler moved away as cold, and the functions it tail-calls.
_MOST_PARTS = 32
_LARGEST_PART = 1 << 18
_MOST_EXITS = 64
_LONGEST_STUB = 16


class Exits(NamedTuple):
    """Where a function starts and ends, as offsets in its file.

    Other functions may share an exit, so a call ends at one only if the stack pointer is as it began.
    """

    entry: int
    #: Its return instructions, and those of the functions that it tail-calls.
    returns: tuple[int, ...]
    #: Where a call goes out of sight: at tail calls that cannot be followed or, if its exits are not
    #: certain, at its entry.
    departures: tuple[int, ...]


def returns_of(functions: Collection[Exits]) -> list[int]:
    return sorted({offset for function in functions for offset in function.returns})


def departures_of(functions: Collection[Exits]) -> list[int]:
    return sorted({offset for function in functions for offset in function.departures})


class Finder:
    """Finds the exits of functions in one file."""

    def __init__(self, image: elf.Elf) -> None:
        self._image = image
        self._decoded: dict[range, dict[int, Instruction]] = {}
        self._slots: dict[int, int] | None = None

    def exits(self, function: elf.Symbol) -> Exits:
        entry = self._image.file_offset(function.value)
        with contextlib.suppress(Undecodable, ReadError):
            returns, departures = self._follow(range(function.value, function.value + function.size))
            if 0 < len(returns) + len(departures) <= _MOST_EXITS:
                offset = self._image.file_offset
                return Exits(entry, tuple(map(offset, returns)), tuple(map(offset, departures)))
        return Exits(entry, (), (entry,))

    def _follow(self, body: range) -> tuple[list[int], list[int]]:
        """Returns the addresses of the returns and of the departures. Raises Undecodable if unsure."""
        parts, code = [body], dict(self._decode(body))
        returns, departures = [], []
        waiting, reached = [body.start], set()
        while waiting:
            if (at := waiting.pop()) in reached:
                continue
            if at not in code:
                # Either another part, or the middle of an instruction.
                part = self._image.function_at(at)
                if not part or len(parts) == _MOST_PARTS or any(_overlap(part, one) for one in parts):
                    raise Undecodable
                parts.append(part)
                code |= self._decode(part)
                if at not in code:
                    raise Undecodable
            reached.add(at)
            flow, end, target = code[at]
            if flow is Flow.RETURN:
                returns.append(at)
            elif flow is Flow.INDIRECT:
                departures.append(at)
            elif flow in (Flow.JUMP, Flow.BRANCH):
                if destination := target if target in code else self._through_stub(target):
                    waiting.append(destination)
                elif flow is Flow.JUMP:
                    departures.append(at)
                else:
                    raise Undecodable
            # A part may end with a call that never returns. After anything else it runs on into the next.
            if flow in (Flow.NEXT, Flow.BRANCH) or (
                flow is Flow.CALL and all(end != part.stop for part in parts)
            ):
                waiting.append(end)
        # What only a `switch` or an exception leads to may be data, and gets no breakpoint. A call that could
        # end there would stay open.
        for at in code.keys() - reached:
            flow, _, target = code[at]
            leaves = target and target not in code and not self._is_dead_end(target, code)
            if leaves or flow in (Flow.RETURN, Flow.INDIRECT):
                raise Undecodable
        return returns, departures

    def _is_dead_end(self, address: int, known: Collection[int]) -> bool:
        """Returns whether the part at an address has no exit, like one that cleans up after an exception.

        It may jump back to the `known` instructions, but a jump to any others may be a tail call.
        """
        if self._through_stub(address) != address or not (part := self._image.function_at(address)):
            return False
        return not any(
            flow in (Flow.RETURN, Flow.INDIRECT) or (target and target not in part and target not in known)
            for flow, _, target in self._decode(part).values()
        )

    def _decode(self, part: range) -> dict[int, Instruction]:
        if not 0 < part.stop - part.start <= _LARGEST_PART:
            raise Undecodable
        if part not in self._decoded:
            code = self._image.code_at(part.start, len(part))
            if len(code) < len(part):
                raise Undecodable
            self._decoded[part] = instructions.decode(self._image.machine, code, part.start)
        return self._decoded[part]

    def _through_stub(self, address: int) -> int:
        """Returns the function that a linker's stub stands for, or 0 if it is in another file.

        Any other address is returned as it is.
        """
        image = self._image
        slot = instructions.stub_slot(image.machine, image.code_at(address, _LONGEST_STUB), address)
        if slot is None:
            return address
        if self._slots is None:
            self._slots = {one.address: one.symbol for one in image.relocations()}
        return image.function_numbered(self._slots.get(slot, 0))


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
