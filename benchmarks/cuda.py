"""What the cuda probe costs a launch, on NVIDIA's real driver, and what it costs the agent. Needs root.

.venv/bin/python benchmarks/cuda.py [--seconds 20]
"""

import argparse
import contextlib
import ctypes
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lab import compile, cuda, gpus, lens
from lab.watching import Watcher

from otel_lens.bpf import attach
from otel_lens.bpf.maps import Map, MapSpec
from otel_lens.workload import elf, procfs

ROUNDS, CALLS = 7, 40_000
PACED = """
    import time
    d = Driver()
    kernels = [d.kernel(f"_Z6kernelILi{number}EEvPf") for number in range(70)]
    d.standInBandwidth(1 << 50)
    print(flush=True)
    due = time.monotonic()
    while True:
        for kernel in kernels:
            d.launch(100, kernel)
        for _ in range(5):
            d.cuMemcpyDtoDAsync_v2(0, 0, 4096, 0), d.sync()
        due += 0.01
        time.sleep(max(due - time.monotonic(), 0))
"""


@contextlib.contextmanager
def bare_counting_uprobe(path):
    """At the symbol: looks up a counter and adds one."""
    counter = Map(MapSpec("counter", 2, 1, ctypes.c_uint32, ctypes.c_uint64))
    instructions = [
        *((0x62, 0x0A, -4, 0), (0xBF, 0xA2, 0, 0), (0x07, 0x02, 0, -4)),
        *((0x18, 0x11, 0, counter.fd), (0, 0, 0, 0), (0x85, 0, 0, 1), (0x15, 0, 2, 0)),
        *((0xB7, 0x01, 0, 1), (0xDB, 0x10, 0, 0), (0xB7, 0, 0, 0), (0x95, 0, 0, 0)),
    ]
    code = b"".join(struct.pack("BBhi", *instruction) for instruction in instructions)
    program = attach.load_program(attach.KPROBE_PROGRAM, "bare", code, len(instructions))
    with path.open("rb") as file:
        (offset,) = elf.function_offsets(file, ["cuLaunchKernel"]).values()
    link = attach.uprobe(program, str(path), offset, at_return=False)
    yield
    assert counter.get(0).value == ROUNDS * CALLS
    os.close(link)


def launch_cost(name, folder):
    driver = Path(shutil.copy(cuda.real(name), folder / "libcuda.so.1"))
    env = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    command = [compile.program("launches", "libcuda_launches.c", "-ldl"), str(ROUNDS), str(CALLS)]

    def traced(**settings):
        with contextlib.closing(Watcher({"probes": "cuda", "spans.level": "all", **settings})) as watch:
            watch.probe("cuda").environment(env)
            seen = watch(command, env=env)
        assert seen.total("cuda.call").count == ROUNDS * CALLS
        return float(seen.output) - untraced

    untraced = float(subprocess.check_output(command, env=env))
    with bare_counting_uprobe(driver):
        bare = float(subprocess.check_output(command, env=env)) - untraced
    counted, timed = traced(), traced(**{"cuda.time_launches": True})
    driver.unlink()
    print(
        f"{name}: a bare uprobe at the symbol adds {bare:.0f} ns, otel-lens {counted:.0f} ns "
        f"({counted / bare:.0%}; target 50%), and {timed:.0f} ns while it times launches"
    )


def usage(pids):
    """CPU seconds of all threads, and resident and proportional megabytes."""
    tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    rows = [line.split() for line in rollups.splitlines()]
    return (
        sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9,
        *(sum(int(row[1]) for row in rows if row[0] == key) * 1024 / 1e6 for key in ("Rss:", "Pss:")),
    )


def agent_cost(folder, seconds):
    env = gpus.Gpus(folder).env
    with subprocess.Popen(cuda.python(PACED), env=env, stdout=subprocess.PIPE) as workload:
        try:
            workload.stdout.readline()
            with lens.agent(folder, "--pid", workload.pid, env=env) as recording:
                time.sleep(4)
                pids = procfs.with_descendants([recording.result.pid])
                before, began = usage(pids)[0], time.monotonic()
                time.sleep(seconds)
                (cpu, resident, proportional), elapsed = usage(pids), time.monotonic() - began
        finally:
            workload.kill()
    print(
        f"At 7,000 launches and 1,000 copies or syncs a second ({recording.total('lens.cuda.calls'):,} calls "
        f"seen), the agent's {len(pids)} processes use {(cpu - before) / elapsed:.2%} of a core (target 1%) "
        f"and {proportional:.1f} MB with shared pages divided (target 46; {resident:.1f} MB resident, summed)"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=20)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    for version in ("libcuda-595", "libcuda-575"):
        launch_cost(version, Path(scratch))
    agent_cost(Path(scratch), options.seconds)
