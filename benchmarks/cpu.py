"""What the `cpu` probe costs: on a context switch, beside `runqlat` of libbpf-tools, and while idle.

Run it as root: python benchmarks/cpu.py. It needs gcc, and `runqlat` on the PATH.
"""

import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lab import cgroups, compile, lens
from lab.cpu import CPUS

ROUNDS = 5
SLEEPERS = 40
IDLE_S = 20
POOL = str(compile.PROGRAMS / "cpu_pool.py")


@contextlib.contextmanager
def runqlat(pid):
    with subprocess.Popen(["stdbuf", "-oL", "runqlat", "-p", str(pid)], stdout=subprocess.PIPE) as tool:
        try:
            assert tool.stdout.readline(), "runqlat did not start"
            yield
        finally:
            tool.send_signal(signal.SIGINT)
            tool.communicate()


def switches(folder):
    """Two threads on one CPU hand a byte to and fro. The tools take turns, and each one's median counts."""
    command = ["taskset", "-c", str(CPUS[-1]), compile.program("switches", "cpu_switches.c")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as program:
        tools = {
            "nothing": contextlib.nullcontext,
            "otel-lens": lambda: lens.agent(folder, "--probes", "cpu", "--pid", program.pid),
            "runqlat": lambda: runqlat(program.pid),
        }
        times = {name: [] for name in tools}
        for _ in range(ROUNDS):
            for name, tool in tools.items():
                with tool():
                    program.stdin.write(b"\n")
                    times[name].append(float(program.stdout.readline()))
    bare = statistics.median(times.pop("nothing"))
    print(f"A context switch, with its read and write: {bare:.0f} ns")
    for name, ns in times.items():
        print(f"  {name} adds {statistics.median(ns) - bare:.0f} ns")


def idle(folder):
    sleeper = [sys.executable, "-ISc", "import time\nwhile True: time.sleep(0.5)"]
    with cgroups.scratch() as cgroup, contextlib.ExitStack() as stack:
        for number in range(SLEEPERS):
            variables = {"OTEL_SERVICE_NAME": f"sleeper-{number}"}
            process = stack.enter_context(subprocess.Popen(cgroups.inside(cgroup, sleeper), env=variables))
            stack.callback(process.kill)
        with lens.agent(folder, "--probes", "cpu", "--cgroup", cgroup) as recording:
            time.sleep(3)
            threads = list(Path(f"/proc/{recording.result.pid}/task").glob("*/schedstat"))
            before = sum(int(path.read_text().split()[0]) for path in threads)
            time.sleep(IDLE_S)
            used = sum(int(path.read_text().split()[0]) for path in threads) - before
    print(f"The agent, on {SLEEPERS} workloads that wake twice a second: {used / IDLE_S / 1e9:.3%} of a core")


def advice():
    cpus = ",".join(map(str, CPUS[-2:]))
    for build, python in (("PyPI", sys.executable), ("Debian", "/usr/bin/python3")):
        before, after = (
            int(subprocess.check_output(["taskset", "-c", cpus, python, POOL, "4", "2"], env=variables))
            for variables in ({"PATH": os.defpath}, {"PATH": os.defpath, "OPENBLAS_NUM_THREADS": "1"})
        )
        print(
            f"{build}'s numpy, 4 workers on 2 CPUs: the advice gives {after / before:.2f} times the products"
        )


if __name__ == "__main__":
    if not shutil.which("runqlat"):
        sys.exit("Install libbpf-tools, which has runqlat")
    with tempfile.TemporaryDirectory() as scratch:
        switches(scratch)
        idle(scratch)
    advice()
