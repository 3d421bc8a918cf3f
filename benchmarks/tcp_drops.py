"""The time that the `tcp` probe adds to a dropped packet, by the kernel's own statistics.

sudo .venv/bin/python benchmarks/tcp_drops.py
"""

import contextlib
import statistics

import measure  # noqa: F401
from lab import cgroups, netns, run_time
from lab.watching import Watcher, python

from otel_lens.sensor.scope import Targets

PACKETS = 50_000
WORKLOAD = """
    import socket, sys
    unread = socket.socket(type=socket.SOCK_DGRAM)
    unread.bind(("127.0.0.1", 7000))
    for _ in range(int(sys.argv[2])):
        unread.sendto(b"x", ("127.0.0.1", int(sys.argv[1])))
"""

with (
    netns.entered(),
    cgroups.scratch() as folder,
    run_time.measured(),
    contextlib.closing(Watcher({"probes": "tcp"}, Targets(cgroups=(folder,)))) as watch,
):
    print("Drop                       ns each (median of 5; least to most)")
    for drop, port in (("harmless (no socket)", 7001), ("harmful (full UDP socket)", 7000)):
        costs = []
        for _ in range(5):
            before = run_time.nanoseconds()
            watch(cgroups.inside(folder, python(WORKLOAD, port, PACKETS)))
            costs.append((run_time.nanoseconds() - before) / PACKETS)
        print(f"{drop:26} {statistics.median(costs):5.0f} ({min(costs):.0f} to {max(costs):.0f})")
