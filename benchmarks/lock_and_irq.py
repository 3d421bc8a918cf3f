"""The share of a worst-case workload's CPU time that goes to the `lock` and `irq` programs.

These probes are loaded in guests alone, where emulation makes a share more telling than a time:

    .venv/bin/python tests/lab/guests.py 6.1 .venv/bin/python benchmarks/lock_and_irq.py
"""

import contextlib
import os
import sys

import measure
from lab import run_time
from lab.watching import Watcher, python

WORKLOADS = {
    "lock": """
        import os, threading
        os.sched_setaffinity(0, {0})
        here, there = threading.Lock(), threading.Lock()
        def play(mine, theirs):
            for _ in range(3000):
                mine.acquire()
                theirs.release()
        there.acquire()
        threading.Thread(target=play, args=(there, here)).start()
        play(here, there)
    """,
    "irq": """
        import socket
        own = socket.socket(type=socket.SOCK_DGRAM)
        own.bind(("127.0.0.1", 0))
        for _ in range(6000):
            own.sendto(b"x", own.getsockname())
            own.recv(1)
    """,
}

if "LENS_TEST_GUEST" not in os.environ:
    sys.exit(__doc__)
for probe, workload in WORKLOADS.items():
    with (
        contextlib.closing(Watcher({"probes": probe, "spans.level": "traced"})) as watch,
        run_time.measured(),
    ):
        before = measure.children_cpu_s()
        watch(python(workload))
        cpu = measure.children_cpu_s() - before
        print(f"{probe:5} {run_time.nanoseconds() / 1e9 / cpu:.1%} of {cpu:.1f} s")
