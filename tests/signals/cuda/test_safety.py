"""Probes must not change what an application does, nor lose count when threads preempt each other."""

import contextlib
import ctypes
import os
import struct
import subprocess
from collections import Counter

import pytest
from lab import compile, cuda
from lab.watching import Watcher

from otel_lens.loader import host
from otel_lens.loader.libbpf import library
from otel_lens.semconv.common import COUNT, SIZE, TID
from otel_lens.semconv.cuda import CALL, DIRECTION, ESTIMATED, OPERATION, STREAM
from otel_lens.signals.cuda import gpu_calls
from otel_lens.workload.exits import Exits

PROBES = "cuda,nccl"
SETTINGS = {"cuda.time_launches": True}

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def env(watch, tmp_path_factory):
    return watch.probe("cuda").environment(cuda.stand_ins(tmp_path_factory.mktemp("cuda")))


def build(source, folder):
    driver = str(cuda.built() / "libcuda.so.1")
    if not source.endswith(".go"):
        return compile.program(
            source + ".out", source, driver, compiler=("g++" if "cpp" in source else "gcc",)
        )
    command = ["go", "build", "-buildvcs=false", "-o", folder / "program", compile.PROGRAMS / source]
    subprocess.run(command, env={**os.environ, "CGO_ENABLED": "1", "CGO_LDFLAGS": driver}, check=True)
    return folder / "program"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("libcuda_cgo.go", marks=pytest.mark.extended),
        "libcuda_throwing.cpp",
        "libcuda_confined.c",
    ],
)
def test_a_workload_behaves_the_same_traced_and_untraced(watch, env, tmp_path, source):
    program, both = build(source, tmp_path), {"stderr": subprocess.STDOUT}
    untraced = subprocess.check_output([program], env=cuda.stand_ins(tmp_path), text=True, **both)
    seen = watch([program], env=env, **both)
    assert seen.output == untraced == "23\n"
    assert [seen.total(CALL, {OPERATION: name, ESTIMATED: None}).count for name in ("launch", "sync")] == [
        23,
        23,
    ]


def test_many_threads_on_one_cpu_each_keep_their_own_arguments(watch, env):
    seen = watch([build("libcuda_threads.c", None), "32", "2003"], env=env)
    assert seen.total(CALL).count == 2 * 32 * 2003
    counts = Counter()
    for span in (*seen.spans("cuda launch"), *seen.spans("cuda memcpy")):
        tid, count = span.attributes[TID], span.attributes[COUNT]
        assert span.attributes[STREAM] == hex(tid)
        assert span.attributes.get(SIZE, tid * count) == tid * count
        counts[span.name, tid] += count
    assert list(counts.values()) == [2003] * 64


def images(program_fd):
    """A program's machine code, and its instructions as the verifier left them."""
    machine, verified = (ctypes.create_string_buffer(1 << 18) for _ in range(2))
    # bpf_prog_info has their lengths at 16, then their addresses.
    wanted = struct.pack("16xIIQQ", len(machine), len(verified), *map(ctypes.addressof, (machine, verified)))
    info = ctypes.create_string_buffer(wanted, len(wanted))
    assert not library().bpf_obj_get_info_by_fd(program_fd, info, ctypes.byref(ctypes.c_uint32(len(info))))
    machine_length, verified_length, shown, _ = struct.unpack("16xIIQQ", info)
    assert shown, "The kernel hides its JIT images"
    return machine.raw[:machine_length], list(struct.iter_unpack("B3xi", verified.raw[:verified_length]))


def test_no_uprobe_runs_on_a_stack_that_its_cpu_shares(watch):
    """A tail call is what denies a program that stack. The x86-64 JIT would reach it through %gs."""
    has_private_stacks = b"\0priv_stack_ptr\0" in host.BTF.read_bytes()
    tail_call, add_this_cpus_offset = (0x85, 12), bytes.fromhex("654c030c25")
    uprobes = [one for one in watch.sensor.shared.kernel._unattached.values() if one[0].in_user_space]
    assert len(uprobes) > 70
    for program, fd in uprobes:
        machine_code, instructions = images(fd)
        assert (tail_call in instructions) == has_private_stacks, program
        assert add_this_cpus_offset not in machine_code, program


@pytest.mark.parametrize("call", ["sync", "launch", "all_reduce"])
def test_a_thread_that_is_cancelled_in_a_call_runs_its_destructors(watch, env, call):
    libraries = [str(cuda.built() / name) for name in ("libcuda.so.1", "libnccl.so.2")]
    program = compile.program("cancelled", "libcuda_cancelled.cpp", *libraries, compiler=("g++",))
    seen = watch([program, call], env=watch.probe("nccl").environment(env))
    assert seen.output == "destroyed\ncancelled\n"
    assert seen.total(CALL, {OPERATION: "sync", ESTIMATED: None}).count == 1
    assert not list(watch.probe("cuda").open_calls()) + list(watch.probe("nccl").open_calls())


def test_functions_whose_exits_are_not_certain_are_still_counted(monkeypatch, tmp_path):
    def uncertain(found):
        return Exits(found.entry, (), (found.entry,))

    def endings(kind, functions, plain=gpu_calls.endings):
        return plain(kind, {name: list(map(uncertain, variants)) for name, variants in functions.items()})

    for signal in ("cuda", "nccl"):
        monkeypatch.setattr(f"otel_lens.signals.{signal}.probe.endings", endings)
    with contextlib.closing(Watcher({"probes": "cuda,nccl"})) as watch:
        env = watch.probe("nccl").environment(watch.probe("cuda").environment(cuda.stand_ins(tmp_path)))
        code = """
            d, n = Driver(), Nccl(0, 1)
            for _ in range(23):
                d.launch(), d.to_device(5), d.sync(), n.all_reduce(1)
        """
        seen = watch(cuda.python(code), env=env)
    assert seen.total(CALL, {ESTIMATED: True}).count == seen.total(CALL).count == 3 * 23
    assert seen.total(CALL, {DIRECTION: "host_to_device"}).size == 5 * 23
    assert seen.total("nccl.call").size == 4 * 23
