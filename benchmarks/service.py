"""The slowdown of the example web service under full load, by the publisher and the default probes.

Two copies of the shop run side by side, export their own spans, and take turns. The agent is attached only
in the watched copy's turns. Exports and the agent's ticks fall in anyone's turn, so wall time would charge
the wrong copy. What counts is CPU time a request: the copy's, the clients', and the agent's.

    sudo .venv/bin/python benchmarks/service.py
"""

import contextlib
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import measure
import switched
from lab import netns, run_time, shop
from measure import Row, Target, cpu_ns

import otel_lens.context
from otel_lens.workload import procfs

#: A block is so many pairs of turns, and lasts long enough for exports and ticks to even out.
BLOCKS, PAIRS, TURN_S = 24, 8, 0.125
CLIENTS = 8
REQUEST = b"GET /product HTTP/1.0\r\n\r\n"
PLAIN_PORT, WATCHED_PORT = 8001, 8002


@contextlib.contextmanager
def serving(port, env):
    """Yields the pids of gunicorn and its workers."""
    env = env | {"SHOP_VENV": str(shop.environment()), "SHOP_PORT": str(port), "PYTHONHASHSEED": "0"}
    with measure.started([shop.START, "--log-level", "warning"], env) as server:
        shop.wait_until_serving(port)
        load(port, 1)
        yield [server.pid, *set(procfs.with_descendants([server.pid])) - {server.pid}]


def load(port, seconds):
    """Returns how many requests were answered, and the clients' CPU time."""
    deadline = time.monotonic() + seconds

    def client(_):
        answered, began = 0, time.thread_time_ns()
        while time.monotonic() < deadline:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(REQUEST)
                assert b" 200 " in connection.makefile("rb").read()
            answered += 1
        return answered, time.thread_time_ns() - began

    with ThreadPoolExecutor(CLIENTS) as pool:
        return _sums(pool.map(client, range(CLIENTS)))


def _sums(pairs):
    return tuple(map(sum, zip(*pairs, strict=True)))


def block(plain, watched, agent):
    """CPU time a request: without otel-lens, with it, and the agent's part of that."""

    def clocks():
        return cpu_ns(*plain), cpu_ns(*watched), agent.cpu_ns()

    def with_agent():
        with agent.attached():
            return load(WATCHED_PORT, TURN_S)

    before = clocks()
    turns = measure.alternate(PAIRS, lambda: load(PLAIN_PORT, TURN_S), with_agent)
    plain_ns, watched_ns, agent_ns = measure.added(clocks(), before)
    (bare_count, bare_clients), (count, clients) = map(_sums, turns)
    return (plain_ns + bare_clients) / bare_count, (watched_ns + clients + agent_ns) / count, agent_ns / count


def rows():
    shop.environment()  # while there is a network
    with (
        netns.entered(),
        measure.backend() as backend,
        serving(PLAIN_PORT, backend) as plain,
        serving(WATCHED_PORT, backend | {"PYTHONPATH": otel_lens.context.FOLDER}) as watched,
        switched.agent("--pid", watched[0], env=backend) as agent,
    ):
        blocks = [block(plain, watched, agent) for _ in range(1 + BLOCKS)][1:]
        with agent.attached(), run_time.measured():
            before = run_time.nanoseconds(agent.pid)
            answered, _ = load(WATCHED_PORT, 2)
            hooks_ns = (run_time.nanoseconds(agent.pid) - before) / answered
    bare, times, in_agent = zip(*blocks, strict=True)
    yield Row(
        f"Slowdown of the example service; a request takes {statistics.median(in_agent) / 1000:.0f} µs of "
        f"the agent and {hooks_ns / 1000:.0f} µs of hooks",
        f"no agent or publisher: {statistics.median(bare) / 1000:,.0f} µs a request",
        measure.slowdown(times, bare),
        Target("at most", 0.02),
        "CPU time",
    )


if __name__ == "__main__":
    measure.show(rows())
