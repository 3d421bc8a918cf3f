"""Finds a library's thread-local block through the dynamic thread vector (DTV).

The DTV is each thread's table of its thread-local blocks. It has a slot for each loaded object, indexed by
the object's module number.
"""

from collections.abc import Collection
from dataclasses import dataclass

from otel_lens.timeline.tls_objects import AARCH64, LoadedObject
from otel_lens.workload import memory
from otel_lens.workload.failure import ReadError

MAX_MODULE = 1 << 16
_MAX_STATE_WORDS = 2048
_MAX_SLOT_LISTS = 128


@dataclass(frozen=True, slots=True)
class Dtv:
    """How to get from a thread pointer to one object's block. Every load is of 64 bits.

        vector = *(thread_pointer + pointer_offset)
        *vector >= minimum, or the thread has no block yet
        block = *(vector + slot_offset), where 0 and -1 mean the same

    A vector begins with its generation under glibc, and with its length under musl. So the one comparison
    rejects both a vector that is too short and a slot that still holds the block of an unloaded library.
    """

    pointer_offset: int
    minimum: int
    slot_offset: int


def musl(machine: int, module: int) -> Dtv:
    """Returns the way to a module's block under musl."""
    return Dtv(-8 if machine == AARCH64 else 8, module, 8 * module)


def glibc(machine: int, module: int, generation: int) -> Dtv:
    """Returns the way to a module's block under glibc, which loaded the module in `generation`."""
    return Dtv(0 if machine == AARCH64 else 8, generation, 16 * module)


def glibc_generation(pid: int, objects: Collection[LoadedObject], module: int) -> int | None:
    """Returns the generation in which glibc gave this module number to one of `objects`, or None if not yet.

    The loader's state holds a pointer to its list of slots, at an offset that differs between builds. So each
    word is tried as that pointer, and accepted only if the slot leads back to the object.
    """
    owners = {
        (loaded.bias, loaded.bias + loaded.info.definition.dynamic)
        for loaded in objects
        if loaded.info.definition
    }
    for loaded in objects:
        if state := loaded.info.glibc_state:
            words = memory.words(pid, loaded.bias + state.value, min(state.size // 8, _MAX_STATE_WORDS))
            for candidate in dict.fromkeys(reversed(words)):  # it lies near the end
                if (generation := _slot_generation(pid, candidate, module, owners)) is not None:
                    return generation
    return None


def _slot_generation(pid: int, slots: int, module: int, owners: Collection[tuple[int, int]]) -> int | None:
    """Returns the generation in a module's slot, or None unless that slot belongs to one of `owners`.

    `slots` may be the address of one of glibc's slot lists: a length, the next list, and that many pairs of
    generation and `struct link_map *`.
    """
    try:
        for _ in range(_MAX_SLOT_LISTS):
            length, following = memory.words(pid, slots, 2)
            if not 0 < length < MAX_MODULE:
                break
            if module < length:
                generation, link_map = memory.words(pid, slots + 16 + 16 * module, 2)
                bias, _name, dynamic = memory.words(pid, link_map, 3)
                return generation if (bias, dynamic) in owners and generation >= 0 else None
            slots, module = following, module - length
    except ReadError as failure:
        if failure.reason != "context_unmapped":
            raise
    return None
