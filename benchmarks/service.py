"""The throughput of the example web service, without otel-lens and with the publisher and the agent.

Two copies of the shop run side by side, and take turns under full load. The agent runs only during the
watched copy's turns, since its hooks fire for the whole host. Both copies export their own spans throughout.
"""

import contextlib
import http.server
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lab import lens, netns, run_time, shop

import otel_lens.context

PAIRS, STUDENT_T = 8, 2.365  # for 95%, with 7 degrees of freedom
#: Seconds. A turn is a whole number of the agent's ticks, and the agent finds the workers during the warm-up.
WARM_UP, TURN = 1.25, 2
CLIENTS = 8
REQUEST = b"GET /product HTTP/1.0\r\n\r\n"
PLAIN_PORT, WATCHED_PORT = 8001, 8002
EXPORT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


class Backend(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def started(command, env, **options):
    with subprocess.Popen(command, env={**os.environ, **EXPORT, **env}, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(port, **env):
    """Yields the pids of gunicorn and its workers."""
    env |= {"SHOP_VENV": str(shop.environment()), "SHOP_PORT": str(port)}
    with started([shop.START, "--log-level", "warning"], env) as server:
        shop.wait_until_serving(port)
        load(port, WARM_UP)
        yield [
            server.pid,
            *map(int, Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()),
        ]


@contextlib.contextmanager
def watching(pid):
    with started([lens.COMMAND, "agent", "--pid", str(pid)], {}, stderr=subprocess.PIPE, text=True) as agent:
        assert any("ready" in line for line in agent.stderr), "the agent did not start"
        yield agent.pid
        agent.terminate()
        agent.stderr.read()


def load(port, seconds):
    """Returns how many requests were answered."""
    deadline = time.monotonic() + seconds

    def client(_):
        answered = 0
        while time.monotonic() < deadline:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(REQUEST)
                assert b" 200 " in connection.makefile("rb").read()
            answered += 1
        return answered

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)))


def cpu_ns(pids):
    """From each process's CPU clock, whose id is that of clock_getcpuclockid(3)."""
    return sum(time.clock_gettime_ns(~pid << 3 | 2) for pid in pids)


def turn(port, application, agent=()):
    """Requests a second, and the microseconds of CPU for each in the application and in the agent."""
    load(port, WARM_UP)
    began, before = time.monotonic(), (cpu_ns(application), cpu_ns(agent))
    answered = load(port, TURN)
    return (
        answered / (time.monotonic() - began),
        (cpu_ns(application) - before[0]) / answered / 1000,
        (cpu_ns(agent) - before[1]) / answered / 1000,
    )


def interval(values):
    """The mean and its 95% interval."""
    return f"{statistics.mean(values):.1f} ± {STUDENT_T * statistics.stdev(values) / PAIRS**0.5:.1f}"


def measure(plain, watched):
    def with_agent():
        with watching(watched[0]) as agent:
            return turn(WATCHED_PORT, watched, [agent])

    without, with_ = [], []
    for pair in range(PAIRS):
        turns = [lambda: without.append(turn(PLAIN_PORT, plain)), lambda: with_.append(with_agent())]
        for take in turns[:: -1 if pair % 2 else 1]:
            take()
    pairs = list(zip(without, with_, strict=True))
    print(f"requests a second without: {interval([a[0] for a in without])}")
    print(f"requests a second with:    {interval([b[0] for b in with_])}")
    print(f"throughput lost:           {interval([100 * (1 - b[0] / a[0]) for a, b in pairs])} %")
    print("CPU time a request")
    print(f"  application without:     {interval([a[1] for a in without])} µs")
    print(f"  added to it:             {interval([b[1] - a[1] for a, b in pairs])} µs (publisher and hooks)")
    print(f"  agent:                   {interval([b[2] for b in with_])} µs")

    with watching(watched[0]) as agent, run_time.measured():
        load(WATCHED_PORT, WARM_UP)
        before = run_time.nanoseconds(agent)
        answered = load(WATCHED_PORT, TURN)
        hooks = (run_time.nanoseconds(agent) - before) / answered / 1000
    print(f"  hooks, on the whole host: {hooks:.1f} µs (the kernel's statistics, in a turn of their own)")


def main():
    shop.environment()  # while there is a network
    with netns.entered(), http.server.ThreadingHTTPServer(("127.0.0.1", 4318), Backend) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        with (
            serving(PLAIN_PORT) as plain,
            serving(WATCHED_PORT, PYTHONPATH=otel_lens.context.FOLDER) as watched,
        ):
            measure(plain, watched)


if __name__ == "__main__":
    main()
