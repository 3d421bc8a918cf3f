"""The time that the `file` probe adds to a cached 4 KiB read. Its cost at 1 MiB is in fio.py.

sudo .venv/bin/python benchmarks/file.py

The probe is not even loaded for the runs without it.
"""

import contextlib
import statistics
import subprocess
import tempfile
from pathlib import Path

import measure  # noqa: F401
from lab import filesystems
from lab.watching import Watcher

PAIRS, STUDENT_95 = 8, 2.365
READ = ("--rw=read", "--time_based", "--runtime=500ms", "--invalidate=0")


def read_ns(run, folder):
    command = filesystems.fio(Path(folder, "data"), [("psync", 1, "--bs=4k", "--size=256k")], *READ)
    (job,) = filesystems.fio_jobs(run(command))
    return 1e9 / job["read"]["iops"]


def without(folder):
    return read_ns(lambda command: subprocess.check_output(command, text=True), folder)


def watched(folder):
    with contextlib.closing(Watcher({"probes": "file", "spans.level": "traced"})) as watch:
        return read_ns(lambda command: watch(command).output, folder)


with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
    plain, added = [], []
    for pair in range(PAIRS):
        results = {way: way(folder) for way in ((without, watched) if pair % 2 else (watched, without))}
        plain.append(results[without])
        added.append(results[watched] - results[without])
margin = STUDENT_95 * statistics.stdev(added) / PAIRS**0.5
print(f"Mean and 95% interval of {PAIRS} alternating pairs")
print(f"{statistics.mean(added):.0f} ± {margin:.0f} ns added to a read of {statistics.mean(plain):.0f} ns")
