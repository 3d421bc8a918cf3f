"""The agent's CPU time at ten times the events, processes, containers and peers, with exact totals.

`python benchmarks/scale.py`, as root. The five sizes run at once, so that noise falls on all alike. Each
has its own agent, with default probes, and its own cgroup. Every process connects to every peer each second.
"""

import contextlib
import statistics
import tempfile
import time
from itertools import pairwise
from typing import NamedTuple

import measure
from lab import cgroups, lens, netns
from lab.watching import python
from measure import Row, Target, cpu_ns, megabytes

from otel_lens.semconv.resource import CONTAINER_ID
from otel_lens.semconv.tcp import PEER_ADDRESS

#: Seconds. The rules' window fills in the warm-up, and each sample holds one export of metrics.
WARM_UP, SAMPLE, SAMPLES = 11, 4, 6
SECONDS = WARM_UP + SAMPLE * SAMPLES

WORKLOAD = """
    import os, socket, struct, sys, time
    top, (seconds, events, processes, containers, peers) = sys.argv[1], map(int, sys.argv[2:])
    server = socket.create_server(("", 0), backlog=4096)
    (joined, joining), port = os.pipe(), server.getsockname()[1]
    for number in range(processes):
        if os.fork():
            continue
        os.makedirs(container := f"{top}/docker-{number % containers:064x}.scope", exist_ok=True)
        with open(f"{container}/cgroup.procs", "w") as members:
            members.write("0")
        os.nice(19)  # hundreds of these must not make the agents miss ticks
        os.close(joining)
        os.read(0, 1)
        began = time.monotonic() + number / processes
        for second in range(seconds):
            time.sleep(max(began + second - time.monotonic(), 0))
            for peer in [*range(peers)] * events:
                with socket.socket() as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.connect((f"127.0.1.{peer + 1}", port))
                    server.accept()[0].close()
        os._exit(0)
    os.close(joining)
    os.read(joined, 1)
    print(flush=True)
    sys.exit(any([os.wait()[1] for _ in range(processes)]))
"""


class Size(NamedTuple):
    #: A second, from each process to each peer.
    events: int = 1
    processes: int = 20
    containers: int = 2
    peers: int = 3


USUAL = Size()
TENFOLD = {name: USUAL._replace(**{name: 10 * usual}) for name, usual in USUAL._asdict().items()}


def check(recording, size):
    each = SECONDS * size.events * size.processes // size.containers
    for container in range(size.containers):
        for peer in range(size.peers):
            where = {CONTAINER_ID: f"{container:064x}", PEER_ADDRESS: f"127.0.1.{peer + 1}"}
            counted = recording.total("lens.tcp.connect.duration", where)
            assert counted == each, f"{size}, {where}: {counted} connects were counted, of {each}"


def side_by_side(sizes):
    """By size, its agent's share of a core in each sample, and its megabytes at the end."""
    env = {"OTEL_METRIC_EXPORT_INTERVAL": str(1000 * SAMPLE)}
    with netns.entered(), contextlib.ExitStack() as folders:
        with contextlib.ExitStack() as running:
            workloads, recordings = [], []
            for size in sizes:
                top = folders.enter_context(cgroups.scratch())
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                workloads.append(running.enter_context(measure.worker(python(WORKLOAD, top, SECONDS, *size))))
                workloads[-1].stdout.readline()
                recordings.append(running.enter_context(lens.agent(folder, "--cgroup", top, env=env)))
            for workload in workloads:
                workload.stdin.close()
            pids, began, clocks = [recording.result.pid for recording in recordings], time.monotonic(), []
            for sample in range(SAMPLES + 1):
                time.sleep(max(began + WARM_UP + sample * SAMPLE - time.monotonic(), 0))
                clocks.append(list(map(cpu_ns, pids)))
            resident = [megabytes(pid, "Rss") for pid in pids]
            assert not any(workload.wait() for workload in workloads)
            late = time.monotonic() - began - SECONDS
            assert late <= 2, f"the workloads ended {late:.0f} s late, so the ratios would be too low"
        for recording, size in zip(recordings, sizes, strict=True):
            check(recording, size)
    shares = [[(b - a) / SAMPLE / 1e9 for a, b in pairwise(own)] for own in zip(*clocks, strict=True)]
    return dict(zip(sizes, zip(shares, resident, strict=True), strict=True))


def rows():
    results = side_by_side([USUAL, *TENFOLD.values()])

    def cost(size):
        shares, resident = results[size]
        return f"{statistics.median(shares):.2%} of a core, {resident:.0f} MB"

    for name, size in TENFOLD.items():
        yield Row(
            f"The agent's CPU at ten times the {name}: {cost(size)}; totals exact",
            f"{USUAL.processes} processes, {USUAL.containers} containers, {USUAL.peers} peers: {cost(USUAL)}",
            measure.ratio(results[size][0], results[USUAL][0]),
            Target("at most", 1.25 if name == "events" else 10),
            "CPU time, side by side",
        )


if __name__ == "__main__":
    measure.show(rows())
