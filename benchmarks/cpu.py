"""What the `cpu` probe costs while idle, and what its advice gains. peers.py has its cost on a switch.

Run it as root: python benchmarks/cpu.py
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import measure
from lab import cgroups, compile, lens
from lab.cpu import CPUS

SLEEPERS = 40
IDLE_S = 20
POOL = str(compile.PROGRAMS / "cpu_pool.py")


def idle(folder):
    sleeper = [sys.executable, "-ISc", "import time\nwhile True: time.sleep(0.5)"]
    with cgroups.scratch() as cgroup, contextlib.ExitStack() as stack:
        for number in range(SLEEPERS):
            variables = {"OTEL_SERVICE_NAME": f"sleeper-{number}"}
            process = stack.enter_context(subprocess.Popen(cgroups.inside(cgroup, sleeper), env=variables))
            stack.callback(process.kill)
        with lens.agent(folder, "--probes", "cpu", "--cgroup", cgroup) as recording:
            time.sleep(3)
            before = measure.cpu_ns(recording.result.pid)
            time.sleep(IDLE_S)
            used = measure.cpu_ns(recording.result.pid) - before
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
    with tempfile.TemporaryDirectory() as scratch:
        idle(scratch)
    advice()
