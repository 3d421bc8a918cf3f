"""How long `otel-lens --help` takes, beside a Python that does nothing."""

import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 21
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "otel-lens --help": [Path(sys.executable).with_name("otel-lens"), "--help"],
}


def cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(command):
    began, cpu = time.perf_counter(), cpu_s()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began, cpu_s() - cpu


if __name__ == "__main__":
    for name, command in COMMANDS.items():
        elapsed, cpu = map(statistics.median, zip(*(timed(command) for _ in range(RUNS)), strict=True))
        print(f"{name:<17} {elapsed:.3f} s, {cpu:.3f} s of CPU time (medians of {RUNS})")
