"""The time that the `io_uring` probe adds to a request, with fio reading 4 KiB from the page cache.

sudo .venv/bin/python benchmarks/io_uring.py
"""

import contextlib
import json
import statistics
import subprocess
import tempfile

import measure
from lab import run_time
from lab.watching import Watcher

REQUESTS = 1 << 18
PAIRS = 5


def cpu_ns(launch, file):
    """fio's CPU time a request, of which its start is the same part with the probe as without."""
    job = ["--name=job", f"--filename={file}", "--size=1M", "--ioengine=io_uring", "--invalidate=0"]
    job += [
        "--bs=4k",
        "--iodepth=16",
        "--iodepth_batch=16",
        f"--io_size={REQUESTS * 4096}",
        "--gtod_reduce=1",
    ]
    before = measure.children_cpu_s()
    output = launch(["fio", "--output-format=json", *job], stdout=subprocess.PIPE).communicate()[0]
    assert json.loads(output)["jobs"][0]["read"]["total_ios"] == REQUESTS
    return (measure.children_cpu_s() - before) / REQUESTS * 1e9


added = {"watched process": [], "other process": []}
with tempfile.NamedTemporaryFile(dir="/var/tmp") as scratch:
    scratch.write(bytes(1 << 20))
    scratch.flush()
    for pair in range(PAIRS):
        plain = cpu_ns(subprocess.Popen, scratch.name)
        with contextlib.closing(Watcher({"probes": "io_uring", "spans.level": "traced"})) as watch:
            added["watched process"].append(cpu_ns(watch.launch, scratch.name) - plain)
            added["other process"].append(cpu_ns(subprocess.Popen, scratch.name) - plain)
            if pair == 0:
                with run_time.measured():
                    cpu_ns(watch.launch, scratch.name)
                in_programs = run_time.nanoseconds() / REQUESTS

print(f"ns of CPU added to a request of {plain:.0f} ns: median of {PAIRS} pairs (least to most)")
for name, costs in added.items():
    print(f"{name:16} {statistics.median(costs):5.0f} ({min(costs):.0f} to {max(costs):.0f})")
print(f"in the probe's programs, by the kernel's statistics: {in_programs:.0f}")
