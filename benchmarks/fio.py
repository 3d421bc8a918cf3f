"""The slowdown of fio, reading 1 MiB at a time, under the default probes and `file`.

The reads are direct, from ext4 on a loop device in memory. A real disk is slower, and hides more.

    sudo .venv/bin/python benchmarks/fio.py
"""

import contextlib
import subprocess
import tempfile
import time

import measure
import switched
from lab import disks, run_time
from lab.receiver import Receiver
from measure import Row, Target

PAIRS, SETTLE_S, TURN_S, WINDOWS = 200, 0.005, 0.04, 10
JOB = "--name=job --size=32M --bs=1M --rw=randread --direct=1 --time_based --runtime=1h --thread"


@contextlib.contextmanager
def reading(disk):
    """fio, which shares its mount with nobody."""
    subprocess.run(["mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", disk.path], check=True)
    with tempfile.TemporaryDirectory() as folder:
        script = f'mount "$0" "$1" && exec fio --directory="$1" {JOB}'
        command = ["unshare", "--mount", "sh", "-c", script, disk.path, folder]
        with measure.started(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as fio:
            while disk.stat()["read"] < 1 << 28:
                assert fio.poll() is None, "fio failed"
                time.sleep(0.05)
            yield fio


def rows():
    def seconds_a_byte():
        time.sleep(SETTLE_S)
        began, before = time.perf_counter(), disk.stat()["read"]
        time.sleep(TURN_S)
        return (time.perf_counter() - began) / max(disk.stat()["read"] - before, 1)

    def with_agent():
        with agent.attached():
            return seconds_a_byte()

    def share_in_hooks():
        began, before = time.perf_counter_ns(), run_time.nanoseconds(agent.pid)
        time.sleep(1)
        return (run_time.nanoseconds(agent.pid) - before) / (time.perf_counter_ns() - began)

    with disks.loop() as disk, reading(disk) as fio, Receiver() as backend:
        with switched.agent("--pid", fio.pid, "--probes=+file", env=backend.env) as agent:
            bare, times = measure.alternate(PAIRS, seconds_a_byte, with_agent)
            with agent.attached(), run_time.measured():
                shares = [share_in_hooks() for _ in range(WINDOWS)]
        assert backend.points("lens.file.duration"), "the file probe saw nothing"
    beside = f"no agent: {1e-9 / measure.median(bare).value:.1f} GB/s"
    what = "Slowdown of fio at 1 MiB, with `file` on"
    yield Row(what, beside, measure.slowdown(times, bare), Target("at most", 0.01), "wall time")
    what = "The share of its time in which our hooks run"
    yield Row(what, "", measure.median(shares, "{:.2%}"), None, "run-time statistics")


if __name__ == "__main__":
    measure.show(rows())
