"""Where functions end. A breakpoint anywhere but on an instruction's first byte would corrupt a program."""

import os
import platform
import re
import subprocess

import pytest
from lab import compile

from otel_lens.workload import elf, exits, instructions

pytestmark = pytest.mark.system
LIBRARIES = f"/usr/lib/{platform.machine()}-linux-gnu"


def found_in(path, *names):
    with open(path, "rb") as file:
        image = elf.Elf(file)
        finder = exits.Finder(image)
        return [finder.exits(image.symbol(name, elf.STT_FUNC)) for name in names]


@pytest.fixture(scope="module")
def library():
    return compile.library("libexits.so", "exits.c")


@pytest.fixture(scope="module")
def arm64_library():
    target = ("-target", "aarch64-linux-none", "-nostdlib")
    return compile.library("libexits-arm64.so", "exits.c", *target, compiler=compile.ZIG)


@pytest.mark.parametrize(
    ("build", "ret"),
    [("library", "c3"), pytest.param("arm64_library", "c0035fd6", marks=pytest.mark.extended)],
)
def test_tail_calls_are_followed_within_the_file(request, build, ret):
    path = request.getfixturevalue(build)
    names = "plain", "tail_calls_plain", "tail_calls_elsewhere", "tail_calls_a_pointer"
    plain, followed, *departing = found_in(path, *names)
    (at,) = plain.returns
    assert path.read_bytes()[at:].startswith(bytes.fromhex(ret))
    assert (followed.returns, followed.departures, plain.departures) == ((at,), (), ())
    for function in departing:
        assert not function.returns
        assert [offset > function.entry for offset in function.departures] == [True]


def test_a_cold_part_has_its_own_return(library):
    listing = subprocess.check_output(["objdump", "-d", library], text=True)
    parts = re.findall(r"<with_cold_part(?:\.cold)?>:\n(.*?)\n\n", listing, re.DOTALL)
    returns = {int(at, 16) for part in parts for at in re.findall(r"(\w+):\tc3 ", part)}
    (function,) = found_in(library, "with_cold_part")
    assert len(parts) == 2
    assert (set(function.returns), function.departures) == (returns, ())


def test_an_operand_is_no_return(library):
    (function,) = found_in(library, "with_c3_in_an_operand")
    assert function.returns == (function.entry + 5,)


def test_no_way_out_is_missed(library):
    names = "runs_on", "run_into", "switches_to_a_thunk", "ends_in_abort"
    runs_on, run_into, switching, aborting = found_in(library, *names)
    assert set(runs_on.returns) == {runs_on.entry + 4, *run_into.returns}
    assert (switching.returns, switching.departures) == ((), (switching.entry,))
    assert (aborting.returns, aborting.departures) == ((aborting.entry + 4,), ())


def test_a_function_that_is_not_certain_is_probed_only_at_its_entry(library):
    names = "with_data_after_it jumps_into_an_instruction with_an_unknown_instruction may_tail_call_elsewhere"
    for function in found_in(library, *names.split()):
        assert (function.returns, function.departures) == ((), (function.entry,))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["libc.so.6", "libm.so.6", "libmpi.so.40"])
def test_instructions_are_split_as_objdump_splits_them(name):
    """glibc has hand-written code for every vector extension."""
    path = os.path.join(LIBRARIES, name)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", "-j", ".text", path], text=True)
    theirs = {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE)}
    decoded = 0
    with open(path, "rb") as file:
        image, part = elf.Elf(file), range(0)
        for address in theirs:
            if address in part or not (found := image.function_at(address)) or found.start != address:
                continue
            part = found
            try:
                ours = instructions.decode(image.machine, image.code_at(address, len(part)), address)
            except instructions.Undecodable:
                continue
            decoded += len(ours)
            for at, one in ours.items():
                # objdump shows fwait and the instruction after it as one.
                assert at in theirs or image.code_at(at - 1, 1) == b"\x9b", hex(at)
                text = theirs.get(at, "")
                assert (one.flow is instructions.Flow.RETURN) == ("ret" in text.split()[:2]), hex(at)
                assert not one.target or f" {one.target:x} <" in text
    assert decoded > 0.8 * len(theirs)
