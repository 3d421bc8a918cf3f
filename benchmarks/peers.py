"""The time added to a block request and a context switch, beside `biolatency` and `runqlat` of libbpf-tools.

sudo .venv/bin/python benchmarks/peers.py
"""

import contextlib
import functools
import re
import signal
import subprocess
from pathlib import Path

import measure
import switched
from lab import compile, disks, netns, run_time
from measure import Row, Target, added, ask, microseconds, ratio

ROUNDS, BURSTS = 24, 5
REQUESTS, SWITCHES = 300, 2000
SPANS_OFF = {"OTEL_LENS_SPANS_LEVEL": "off"}


def program():
    return compile.program("events", str(Path(__file__).with_name("events.c")))


@contextlib.contextmanager
def libbpf_tool(*command):
    """Yields its pid once it traces. It must have something to show at the end."""
    with measure.started(["stdbuf", "-oL", *map(str, command)], stdout=subprocess.PIPE) as tool:
        assert tool.stdout.readline(), f"{command[0]} did not start"
        yield tool.pid
        tool.send_signal(signal.SIGINT)
        assert re.search(r"\d", tool.stdout.read()), f"{command[0]} saw nothing"


@contextlib.contextmanager
def workload():
    """Yields it, its disk, and a function that starts an agent on it with spans off."""
    with (
        netns.entered(),
        disks.loop() as disk,
        measure.backend() as backend,
        measure.worker(measure.pinned(program(), disk.path)) as events,
    ):
        yield events, disk, functools.partial(switched.agent, "--pid", events.pid, env=backend | SPANS_OFF)


def request():
    """The request's path crosses threads, and its time varies by more than either tool adds."""

    def turn(tool):
        with tool as pid:
            ask(events, "wall request", REQUESTS)
            before = run_time.nanoseconds(pid)
            ask(events, "wall request", BURSTS * REQUESTS)
            return (run_time.nanoseconds(pid) - before) / BURSTS / REQUESTS

    with workload() as (events, disk, agent), agent("--probes=block") as block, run_time.measured():
        ours, theirs = measure.alternate(
            ROUNDS, lambda: turn(block.attached()), lambda: turn(libbpf_tool("biolatency", "-d", disk.name))
        )
    yield Row(
        f"Added to a block request: {microseconds(ours)}",
        f"`biolatency`: {microseconds(theirs)}",
        ratio(ours, theirs),
        Target("at most", 1.5),
        "run-time statistics",
    )


def switch():
    def turn(tool):
        with tool:
            return min(ask(events, "cpu switch", SWITCHES) for _ in range(BURSTS))

    with workload() as (events, _, agent), agent("--probes=cpu") as cpu, agent() as default:
        alone, bare, together, theirs = measure.alternate(
            ROUNDS,
            lambda: turn(cpu.attached()),
            lambda: turn(contextlib.nullcontext()),
            lambda: turn(default.attached()),
            lambda: turn(libbpf_tool("runqlat", "-p", events.pid)),
        )
    for probes, ours in (("the `cpu` probe", alone), ("all default probes", together)):
        yield Row(
            f"Added to a context switch by {probes}: {microseconds(added(ours, bare))}",
            f"`runqlat`: {microseconds(added(theirs, bare))}",
            ratio(added(ours, bare), added(theirs, bare)),
            Target("at most", 1),
            "CPU time",
        )


if __name__ == "__main__":
    measure.show(request(), switch())
