"""What the `file` probe costs fio at 1 MiB a transfer, and a cached 4 KiB read.

sudo .venv/bin/python benchmarks/file.py [FOLDER]

FOLDER is on the disk to measure. The probe is not even loaded for the runs without it.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measure  # noqa: F401
from lab import filesystems
from lab.watching import Watcher

PAIRS, STUDENT_95 = 8, 2.365
READ = ("--rw=read", "--time_based", "--runtime=500ms", "--invalidate=0")


def reading(run, folder, *options):
    command = filesystems.fio(Path(folder, "data"), [("psync", 1, *options)], *READ)
    filesystems.run("sync", Path(folder, "data"))
    (job,) = filesystems.fio_jobs(run(command))
    return job["read"]


def figures(run, folder):
    """Bytes a second direct and cached, and the nanoseconds of a small read."""
    direct, cached = (reading(run, folder, f"--direct={flag}")["bw_bytes"] for flag in (1, 0))
    return direct, cached, 1e9 / reading(run, folder, "--bs=4k", "--size=256k")["iops"]


def without(folder):
    return figures(lambda command: subprocess.check_output(command, text=True), folder)


def watched(folder):
    with contextlib.closing(Watcher({"probes": "file", "spans.level": "traced"})) as watch:
        return figures(lambda command: watch(command).output, folder)


def interval(values):
    return f"{statistics.mean(values):+.1f} ± {STUDENT_95 * statistics.stdev(values) / PAIRS**0.5:.1f}"


with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as folder:
    pairs = []
    for pair in range(PAIRS):
        results = {way: way(folder) for way in ((without, watched) if pair % 2 else (watched, without))}
        pairs.append((results[without], results[watched]))
print(f"Mean and 95% interval of {PAIRS} alternating pairs")
for place, name in enumerate(("direct", "cached")):
    plain = statistics.mean(off[place] for off, _ in pairs) / 2**20
    change = interval([100 * (on[place] / off[place] - 1) for off, on in pairs])
    print(f"bandwidth of {name} 1 MiB reads  {change} % of {plain:,.0f} MiB/s")
print(f"added to a cached 4 KiB read     {interval([on[2] - off[2] for off, on in pairs])} ns")
