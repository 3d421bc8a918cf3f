"""The time that the probes add to a block request, a connect and an mmap, by the kernel's own statistics.

sudo .venv/bin/python benchmarks/events.py
"""

import contextlib
import statistics

import measure  # noqa: F401
from lab import disks, netns, run_time
from lab.watching import Watcher, python

EVENTS = 30_000
WORKLOAD = """
    import mmap, os, socket, struct, sys
    disk, block = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    server = socket.create_server(("127.0.0.1", 0))
    def request():
        os.preadv(disk, [block], 0)
    def connect():
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.connect(server.getsockname())
            server.accept()[0].close()
    def mapping():
        mmap.mmap(-1, 4096).close()
    for _ in range(int(sys.argv[3])):
        globals()[sys.argv[2]]()
"""

with netns.entered(), disks.loop() as disk, run_time.measured():
    print("Event    Spans   ns each (median of 5; least to most)")
    for probe, event in (("block", "request"), ("tcp", "connect"), ("tcp", "mapping")):
        for level in ("traced", "all"):
            with contextlib.closing(Watcher({"probes": probe, "spans.level": level})) as watch:
                costs = []
                for _ in range(5):
                    before = run_time.nanoseconds()
                    watch(python(WORKLOAD, disk.path, event, EVENTS))
                    costs.append((run_time.nanoseconds() - before) / EVENTS)
            print(
                f"{event:8} {level:7} {statistics.median(costs):5.0f} ({min(costs):.0f} to {max(costs):.0f})"
            )
