"""Each target on seeded changes to its seeds. guided.py searches further."""

import random

import pytest
from fuzz.targets import TARGETS


def changed(chance, seed):
    data = bytearray(seed)
    for _ in range(chance.randrange(4)):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        pieces = (chance.randbytes(1), b"", b"\0", b"\xff" * 4, b"9", data[other : other + 9])
        data[at : at + chance.choice((0, 1, 1, 1, 4))] = chance.choice(pieces)
    return bytes(data)


def case(name):
    """The kernel's records are read from real maps, and the ELF seeds are made by gcc."""
    return pytest.param(name, marks=pytest.mark.system) if name in ("kernel_records", "elf") else name


@pytest.mark.parametrize("name", [case(name) for name in TARGETS])
def test_no_input_breaks_it(name):
    chance, seeds = random.Random(name), TARGETS[name].seeds()
    with TARGETS[name].opened() as target:
        for _ in range(TARGETS[name].rounds):
            target(changed(chance, chance.choice(seeds)))
