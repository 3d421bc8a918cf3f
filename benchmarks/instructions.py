"""The instructions added to a block request, a connect and a context switch, beside bpftrace and tcpconnlat.

Those need tracefs and kprobes, so this runs in the 6.1 guest, whose clock QEMU advances by a nanosecond for
each instruction. The counts repeat, so each tool takes one turn.

    .venv/bin/python benchmarks/instructions.py
"""

import contextlib
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import measure
import peers
from lab import disks, guests
from lab.watching import Seen, Watcher
from measure import Row, Target, added, ask, ratio

from otel_lens.semconv import block, cpu, tcp
from otel_lens.sensor.scope import Targets

#: Bursts are short, so that most hold no timer tick or deferred freeing. All that tcpconnlat prints must fit
#: in a pipe.
BURSTS, EVENTS = 201, 2
STEADY = 0.005
#: Each event's probe and kind, and its name in the table.
KINDS = {
    "request": ("block", block.REQUEST, "a block request"),
    "connect": ("tcp", tcp.CONNECT, "a connect"),
    "switch": ("cpu", cpu.WAIT, "a context switch"),
}


@contextlib.contextmanager
def bpftrace(event, argument):
    script = Path(__file__).with_name("bpftrace") / f"{event}.bt"
    with measure.started(["bpftrace", script, str(argument)], stdout=subprocess.PIPE) as tool:
        assert tool.stdout.readline(), "bpftrace did not start"
        while not _waits(tool.pid):  # it speaks before it attaches
            assert tool.poll() is None
            time.sleep(0.02)
        yield
        tool.send_signal(signal.SIGINT)
        assert "@latency[" in tool.stdout.read(), "bpftrace saw nothing"


def _waits(pid):
    return Path(f"/proc/{pid}/wchan").read_text() in ("ep_poll", "do_epoll_wait")


@contextlib.contextmanager
def ours(probe, counted, pid):
    settings = {"probes": probe, "spans.level": "off"}
    with contextlib.closing(Watcher(settings, Targets(pids=(pid,)))) as watch:
        yield
        batch = watch.sensor.read(last=True)  # the `cpu` probe holds small sums back
        assert Seen(0, 0).add(batch).total(counted).count, "otel-lens saw nothing"


def count(program):
    """In the guest: prints what each tool adds to each event."""

    def turn(event, tool):
        with tool:
            return [ask(events, "wall", event, EVENTS) for _ in range(1 + BURSTS)][1:]

    def settled(event):
        """The count with no tool. A guest's first few hundred connects cost a quarter more."""
        counts = []
        while len(counts) < 3 or not math.isclose(min(counts[-3:]), max(counts[-3:]), rel_tol=STEADY):
            counts.append(statistics.median(turn(event, contextlib.nullcontext())))
            time.sleep(0.5)
        return counts[-1]

    # At real-time priority, so that a tool's own process does not run, and count, within a burst.
    with disks.null_blk() as disk, measure.worker(["chrt", "-f", "1", program, disk.path]) as events:
        device = os.stat(disk.path).st_rdev
        for event, (probe, counted, _) in KINDS.items():
            argument = os.major(device) << 20 | os.minor(device) if event == "request" else events.pid
            tools = {"otel-lens": ours(probe, counted, events.pid), "bpftrace": bpftrace(event, argument)}
            if event == "connect":
                tools["tcpconnlat"] = peers.libbpf_tool("tcpconnlat", "-p", events.pid)
            before = settled(event)
            turns = {name: turn(event, tool) for name, tool in tools.items()}
            assert math.isclose(before, settled(event), rel_tol=STEADY), "the count with no tool has moved"
            print(json.dumps({name: added(counts, [before] * BURSTS) for name, counts in turns.items()}))


def rows():
    guest = guests.run("6.1", [sys.executable, __file__, peers.program()], timeout=1800, icount=True)
    assert guest.returncode == 0, guest.stderr
    for (*_, name), line in zip(KINDS.values(), guest.stdout.splitlines(), strict=True):
        tools = json.loads(line)
        own = tools.pop("otel-lens")
        for peer, theirs in tools.items():
            yield Row(
                f"Added to {name}: {statistics.median(own):,.0f} instructions",
                f"`{peer}`: {statistics.median(theirs):,.0f}",
                ratio(own, theirs),
                Target("under", 1) if peer == "bpftrace" else Target("at most", 1.5),
                "instruction counts",
            )


if __name__ == "__main__":
    count(*sys.argv[1:]) if sys.argv[1:] else measure.show(rows())
