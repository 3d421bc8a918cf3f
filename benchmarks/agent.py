"""What the agent costs: time to ready, idle CPU and memory, and CPU as the event rate grows tenfold.

    sudo .venv/bin/python benchmarks/agent.py [--seconds 20] [--probes default]

It watches one workload of its own, in its own network namespace, and exports over HTTP to loopback.
"""

import argparse
import statistics
import time
from pathlib import Path

import measure
from lab import disks, netns
from lab.receiver import Receiver
from lab.watching import python

from otel_lens.workload import procfs

#: Each line of input is a rate and a length: so many direct reads, and as many connects, a second.
WORKLOAD = """
    import mmap, os, socket, struct, sys, time
    disk, block = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    server = socket.create_server(("127.0.0.1", 7000))
    for line in sys.stdin:
        (rate, seconds), start = map(int, line.split()), time.monotonic()
        for step in range(100 * seconds):
            for _ in range(rate // 100):
                os.preadv(disk, [block], 0)
                with socket.socket() as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.connect(("127.0.0.1", 7000))
                    server.accept()[0].close()
            time.sleep(max(0, start + (step + 1) / 100 - time.monotonic()))
        print(2 * rate * seconds / (time.monotonic() - start), flush=True)
"""


def map_megabytes(pid):
    """Kernel memory, which no process's PSS includes."""
    notes = [note.read_text() for note in Path(f"/proc/{pid}/fdinfo").iterdir()]
    maps = {text.partition("map_id:")[2].split()[0]: text for text in notes if "map_id:" in text}
    return sum(int(text.partition("memlock:")[2].split()[0]) for text in maps.values()) / 1e6


def main(seconds, probes):
    with (
        netns.entered(),
        disks.loop() as disk,
        Receiver() as backend,
        measure.worker(python(WORKLOAD, disk.path)) as workload,
    ):
        options, starts = (f"--pid={workload.pid}", f"--probes={probes}"), []
        for _ in range(9):
            began = time.monotonic()
            with measure.agent(*options, env=backend.env):
                starts.append(time.monotonic() - began)
        print(f"Ready in {statistics.median(starts):.2f} s (median of 9; at most {max(starts):.2f} s)")

        print("Level   Events a second  Share of a core  PSS, MB  RSS, MB  Kernel maps, MB")
        for level, rates in (("traced", (0, 500, 5000)), ("all", (500, 5000))):
            with measure.agent(*options, env=backend.env | {"OTEL_LENS_SPANS_LEVEL": level}) as agent:
                time.sleep(2)
                pids = procfs.with_descendants([agent.pid])
                for rate in rates:
                    before, start = measure.cpu_ns(*pids), time.monotonic_ns()
                    events = measure.ask(workload, rate, seconds)
                    share = (measure.cpu_ns(*pids) - before) / (time.monotonic_ns() - start)
                    pss, rss = (
                        sum(measure.megabytes(pid, field) for pid in pids) for field in ("Pss", "Rss")
                    )
                    maps = map_megabytes(agent.pid)
                    print(f"{level:7} {events:15,.0f} {share:16.3%} {pss:8.1f} {rss:8.1f} {maps:16.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--probes", default="default")
    main(**vars(parser.parse_args()))
