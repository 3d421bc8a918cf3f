"""The CPU time that the `dns` probe adds to a lookup, on a private copy of the C library.

sudo .venv/bin/python benchmarks/dns.py
"""

import contextlib
import statistics
import subprocess

import measure
from lab import dns, netns
from lab.watching import Watcher

LOOKUPS = 20_000
#: The library refuses so long a label without asking anyone.
NAMES = (b"x" * 70 + b".test\n") * LOOKUPS


def microseconds(running):
    costs = []
    for _ in range(5):
        before = measure.children_cpu_s()
        with running() as process:
            process.communicate(NAMES)
        costs.append((measure.children_cpu_s() - before) / LOOKUPS * 1e6)
    return statistics.median(costs)


def unwatched():
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


with netns.entered():
    command = dns.looker("musl")
    plain = microseconds(unwatched)
    with contextlib.closing(Watcher({"probes": "dns", "spans.level": "traced"})) as watch:
        watched = microseconds(lambda: dns.attached(watch, "musl"))
        bystander = microseconds(unwatched)
print("µs of CPU added to a lookup (median of 5)")
print(f"watched process            {watched - plain:5.1f}")
print(f"other user of the library  {bystander - plain:5.1f}")
