"""An agent that watches 1,000 threads in 50 containers, beneath one parent cgroup.

`python benchmarks/containers.py`, as root, takes a minute. Each container has 4 processes of 5 threads. Every
thread wakes 5 times a second, and every process connects to its container's peer once a second.
"""

import contextlib
import time
from itertools import pairwise

import measure
from lab import cgroups, netns, run_time
from lab.watching import python
from measure import Row, Target, cpu_ns, megabytes

CONTAINERS, PROCESSES, THREADS = 50, 4, 5
#: Seconds. The rules' window fills in the warm-up, and each sample holds one export of metrics.
WARM_UP, SAMPLE, SAMPLES = 12, 10, 4

WORKLOAD = """
    import os, random, select, socket, struct, sys, threading, time
    top, (containers, processes, threads) = sys.argv[1], map(int, sys.argv[2:])
    server = socket.create_server(("", 0), backlog=4096)
    (joined, joining), port = os.pipe(), server.getsockname()[1]

    def work(peer):
        time.sleep(random.random())
        while True:
            for _ in range(5):
                time.sleep(0.2)
            if peer:
                with socket.socket() as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.connect((peer, port))
                    server.accept()[0].close()

    for number in range(containers * processes):
        if os.fork():
            continue
        os.makedirs(container := f"{top}/docker-{number % containers:064x}.scope", exist_ok=True)
        with open(f"{container}/cgroup.procs", "w") as members:
            members.write("0")
        for peer in [f"127.0.1.{number % containers + 1}"] + [None] * (threads - 2):
            threading.Thread(target=work, args=(peer,), daemon=True).start()
        os.close(joining)
        while not select.select([0], [], [], 0.2)[0]:
            pass
        os._exit(0)
    os.close(joining)
    os.read(joined, 1)
    print(flush=True)
    sys.exit(any([os.wait()[1] for _ in range(containers * processes)]))
"""


@contextlib.contextmanager
def running():
    """Yields the parent cgroup, once all the threads are in it."""
    with (
        cgroups.scratch() as top,
        measure.worker(python(WORKLOAD, top, CONTAINERS, PROCESSES, THREADS)) as workload,
    ):
        workload.stdout.readline()
        try:
            yield top
        finally:
            workload.stdin.close()
            workload.wait()


def rows():
    with (
        netns.entered(),
        running() as top,
        measure.backend() as backend,
        measure.agent("--cgroup", top, env=backend) as agent,
    ):
        began, hooks = time.monotonic(), []
        with run_time.measured():
            for second in range(2, WARM_UP):
                time.sleep(max(began + second - time.monotonic(), 0))
                hooks.append(run_time.nanoseconds(agent.pid))
        clocks = []
        for sample in range(SAMPLES + 1):
            time.sleep(max(began + WARM_UP + sample * SAMPLE - time.monotonic(), 0))
            clocks.append(cpu_ns(agent.pid))
        resident = megabytes(agent.pid, "Rss")
    yield Row(
        f"The agent with {CONTAINERS * PROCESSES * THREADS:,} threads in {CONTAINERS} containers: "
        f"share of a core; {resident:.0f} MB",
        "",
        measure.mean([(b - a) / SAMPLE / 1e9 for a, b in pairwise(clocks)], "{:.2%}"),
        Target("under", 0.01),
        "CPU time",
    )
    shares = [(b - a) / 1e9 for a, b in pairwise(hooks)]
    yield Row("Its hooks: share of a core", "", measure.median(shares, "{:.2%}"), None, "run-time statistics")


if __name__ == "__main__":
    measure.show(rows())
