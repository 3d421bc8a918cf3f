"""Values that Python needs without loading an object are the same as those in the compiled C."""

import contextlib
import ctypes
import signal

import pytest
from elftools.elf.elffile import ELFFile

from otel_lens import config
from otel_lens.loader.objects import CORE, FOLDER, ProbeObject
from otel_lens.model.vm import QEMU
from otel_lens.semconv import block, common, cuda, file, io_uring, tcp, timeline
from otel_lens.signals.mpi.functions import FUNCTIONS
from otel_lens.signals.process.facts import CRASH_SIGNALS

pytestmark = pytest.mark.system


@pytest.fixture
def compiled():
    with contextlib.ExitStack() as opened:
        yield lambda name: opened.enter_context(contextlib.closing(ProbeObject(name)))


def words(probe, enum):
    """The members' names in lower case, without the prefix that they share."""
    return [member.name.partition("_")[2].lower() for member in probe.layouts.named(enum)]


def test_a_constant_keeps_all_64_bits(compiled):
    assert compiled(CORE).layouts.constant("LENS_CGROUP_BIT") == 1 << 63
    assert compiled("cuda").layouts.constant("STREAM_NONE") == 2**64 - 1


def test_the_histograms_bounds(compiled):
    core = compiled(CORE)
    decade, last = map(core.layouts.constant, ("FIRST_BOUND_NS", "LAST_BOUND_NS"))
    bounds = []
    while decade < last:
        bounds += (decade, 2 * decade, 5 * decade)
        decade *= 10
    assert (*bounds, last) == common.BOUNDS_NS
    assert len(core.map_spec("totals").value().buckets) == len(common.BOUNDS_NS) + 1


def test_the_span_levels(compiled):
    for level in words(compiled(CORE), "lens_level"):
        assert config.load(None, {"OTEL_LENS_SPANS_LEVEL": level}, {}, {})["spans.level"] == level


@pytest.mark.parametrize(
    ("name", "enum", "in_python", "only_in_c"),
    [
        ("block", "block_operation", block.SPANS, {"other"}),
        ("cuda", "cuda_operation", cuda.SPANS, {"name"}),
        ("file", "file_operation", file.SPANS, set()),
        ("mpi", "mpi_kind", {function.kind for function in FUNCTIONS}, set()),
        ("ledger", "ledger_part", timeline.TIME.keys() - {"cpu", "await"}, {"gpu_blocked"}),
    ],
)
def test_word_lists(compiled, name, enum, in_python, only_in_c):
    assert set(words(compiled(name), enum)) == {*in_python, *only_in_c}


def test_the_drop_reason_that_rules_name(compiled):
    assert tcp.LISTEN_OVERFLOW.lower() in words(compiled("tcp"), "tcp_drop_reason")


def test_the_signals_that_are_crashes(compiled):
    crashes = compiled("process").layouts.constant("CRASHES")
    assert crashes == sum(1 << signal.Signals[name] for name in CRASH_SIGNALS)


def test_the_opcodes_of_reads_and_writes(compiled):
    constant = compiled("io_uring").layouts.constant
    for mask, suffix in (("PLAIN", ""), ("REGISTERED", "_fixed")):
        named = {name for opcode, name in enumerate(io_uring.OPERATIONS) if constant(mask) >> opcode & 1}
        assert named == {name + suffix for name in ("read", "write", "readv", "writev")}


def test_python_s_lists_fit_their_tables(compiled):
    assert len(FUNCTIONS) <= compiled("mpi").map_spec("mpi_functions").entries
    commands = compiled(CORE).map_spec("state").value().commands
    assert len(QEMU) <= len(commands)
    assert {len(name) for name in QEMU} == {ctypes.sizeof(commands) // len(commands)}


def test_no_object_has_read_only_data():
    """A struct's constant initialiser can make some. Linux 5.10 then refuses the object's BTF, and so follows
    each function at every call, until the program is too large for it."""
    for path in FOLDER.glob("*.bpf.o"):
        with path.open("rb") as file:
            assert not ELFFile(file).get_section_by_name(".rodata"), path.name
