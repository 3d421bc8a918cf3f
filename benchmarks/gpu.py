"""The CPU time and memory of the agent's processes, NVML's child included, beside a busy CUDA process.

It uses the tests' stand-in driver and NVML. `python benchmarks/gpu.py [GPUS]`, as root.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from lab import cuda, lens
from lab.gpus import Gpus
from lab.receiver import Receiver

from otel_lens.workload import procfs

SECONDS = 20
#: So that its calls become spans.
TRACED = {"TRACEPARENT": f"00-{'4b' * 16}-{'7c' * 8}-01"}
TRAINER = """
    import itertools, os, time
    cuda = Driver()
    kernels = itertools.cycle([cuda.kernel(f"kernel_{number}") for number in range(300)])
    cuda.allocate(1 << 30)
    for _ in range(4):
        if not os.fork():
            os.read(0, 1)
            os._exit(0)
    print(flush=True)
    due = time.monotonic()
    while True:
        for _ in range(10):
            for _ in range(7):
                cuda.launch(1, next(kernels))
            cuda.sync()
        due += 0.01
        time.sleep(max(due - time.monotonic(), 0))
"""


def cpu_ns(pid):
    return time.clock_gettime_ns(~pid << 3 | 2)  # the process's CPU clock, as clock_getcpuclockid makes it


def megabytes(pid, field):
    return int(re.search(rf"^{field}: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[1]) / 1024


def main(count="1"):
    with tempfile.TemporaryDirectory() as folder, Receiver() as receiver:
        env = Gpus(folder, int(count)).env | receiver.env
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(cuda.python(TRAINER), env={**os.environ, **env, **TRACED}, **pipes) as trainer:
            try:
                trainer.stdout.readline()
                with lens.agent(folder, "--pid", trainer.pid, env=env) as recording:
                    time.sleep(12)  # for the rules' window to fill
                    pids = procfs.with_descendants([recording.result.pid])
                    before = list(map(cpu_ns, pids))
                    time.sleep(SECONDS)
                    rows = [
                        ((cpu_ns(pid) - was) / SECONDS / 1e7, megabytes(pid, "Pss"), megabytes(pid, "Rss"))
                        for pid, was in zip(pids, before, strict=True)
                    ]
            finally:
                trainer.kill()
    launches = recording.total("lens.cuda.calls", {"lens.cuda.operation": "launch"})
    print(f"{count} GPU(s), default probes, {launches:,} launches in about {SECONDS + 12} s")
    print(f"{'':8}{'% of a core':>12}{'PSS, MB':>10}{'RSS, MB':>10}")
    for name, row in zip(("agent", "NVML", "sum"), (*rows, map(sum, zip(*rows, strict=True))), strict=True):
        print("{:8}{:12.2f}{:10.1f}{:10.1f}".format(name, *row))


if __name__ == "__main__":
    main(*sys.argv[1:])
