"""The agent while its backend or its disk fails: how long SIGTERM takes, and whether memory stays flat.

sudo .venv/bin/python benchmarks/outage.py [--memory SECONDS [--spans]]
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure  # noqa: F401
from lab import cgroups, holdings, netns, outage
from lab.receiver import Receiver

PROTOCOLS = ("http/protobuf", "grpc")
PORT = 4300
SPANS_A_SECOND, PEERS = 3000, 190
HANG_S, MOST_S = 12, 5


@contextlib.contextmanager
def backend(protocol, fault):
    if fault == "refuses":
        yield
    elif fault == "is silent":
        with socket.create_server(("127.0.0.1", PORT)):
            yield
    else:
        stall = outage.stalling(protocol, threading.Event())
        answers = {
            "works": [],
            "stalls": [stall] * 1000,
            "works, then stalls": [],
            "throttles for 1 s": [outage.throttling(protocol, 1)] * 1000,
            "throttles for 1 h": [outage.throttling(protocol, 3600)] * 1000,
            "redirects": [outage.redirecting(protocol)] * 1000,
        }[fault]
        with Receiver(protocol, port=PORT) as receiver:
            for queue in receiver.answers.values():
                queue += answers
            yield lambda: [
                queue.extend([stall] * 1000) for queue in receiver.answers.values() if "then" in fault
            ]


@contextlib.contextmanager
def place(fault):
    """A folder for the recordings, `--output`, and what makes the fault begin."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        output, beginning = folder / "recording.jsonl", contextlib.ExitStack()
        if fault == "is full":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k,mode=755", "tmpfs", folder], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", folder])
        elif fault == "is a pipe that nobody reads":
            os.mkfifo(output)
            stack.callback(os.close, os.open(output, os.O_RDONLY | os.O_NONBLOCK))
        elif fault == "is a FUSE mount that hangs":
            lower = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(subprocess.Popen(["bindfs", "-f", lower, folder]))
            stack.callback(server.terminate)
            stack.callback(subprocess.run, ["umount", "--lazy", folder])
            while not folder.is_mount():
                time.sleep(0.05)
            thaw = threading.Timer(HANG_S, server.send_signal, [signal.SIGCONT])
            stack.callback(server.send_signal, signal.SIGCONT)
            stack.callback(thaw.cancel)
            beginning.callback(thaw.start)
            beginning.callback(server.send_signal, signal.SIGSTOP)
        yield folder, output, beginning.close


def ending(protocol, backend_fault, place_fault):
    """Seconds from SIGTERM until the probes are gone, and until the exit. The client is a Slurm job."""
    with (
        netns.entered(),
        cgroups.scratch() as top,
        backend(protocol, backend_fault) as turn,
        place(place_fault) as (folder, output, begin),
    ):
        job = top / "system.slice/slurmstepd.scope/job_7/step_0/user/task_0"
        options = {
            "env": {"OTEL_LENS_SLURM_RECORDINGS": str(folder)},
            "wrap": lambda c: cgroups.inside(job, c),
        }
        with outage.agent(protocol, PORT, "--output", output, **options) as agent:
            agent.connect(300)
            time.sleep(2.5)
            assert list(folder.glob("*/*7*.jsonl")), "no job was recorded"
            links = holdings.identifiers(agent.process.pid, "link")
            begin(), turn and turn()
            agent.connect(300)
            began = time.monotonic()
            agent.process.terminate()
            while any(map(is_attached, links)):
                time.sleep(0.02)
            detached = time.monotonic() - began
            assert agent.process.wait() == 0
            return detached, time.monotonic() - began


def is_attached(link):
    with holdings.opened("link", link) as fd:
        return fd is not None


def memory(protocol, seconds, spans):
    """Resident MB through an outage, with a histogram for each peer exported every second."""
    env = {} if spans else {"OTEL_LENS_SPANS_LEVEL": "off"}
    with netns.entered(), backend(protocol, "is silent"), outage.agent(protocol, PORT, env=env) as agent:
        sizes, began = [], time.monotonic()
        for second in range(1, seconds + 1):
            agent.connect(SPANS_A_SECOND if spans else PEERS)
            time.sleep(max(began + second - time.monotonic(), 0))
            if second == 2 or second % (seconds // 8) == 0:
                sizes.append(holdings.resident_kib(agent.process.pid) * 1024 / 1e6)
        agent.stop()
        assert "is full" in agent.log, "the queue never filled: give it longer"
        return sizes


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--memory", type=int, metavar="SECONDS", help="measure memory for so long, not SIGTERM")
parser.add_argument("--spans", action="store_true", help="with --memory, fill the queue of spans too")
arguments = parser.parse_args()
with ThreadPoolExecutor(4) as pool:
    if seconds := arguments.memory:
        print(f"Resident MB after 2 s of a silent backend, and after each eighth of {seconds} s")
        results = pool.map(lambda protocol: memory(protocol, seconds, arguments.spans), PROTOCOLS)
        for protocol, sizes in zip(PROTOCOLS, results, strict=True):
            print(f"{protocol:14}", *(f"{size:6.1f}" for size in sizes))
        sys.exit()
    faults = ("works", "refuses", "is silent", "stalls", "works, then stalls")
    faults += ("throttles for 1 s", "throttles for 1 h", "redirects")
    cases = [(protocol, fault, "works") for protocol in PROTOCOLS for fault in faults]
    places = ("is full", "is a pipe that nobody reads", "is a FUSE mount that hangs")
    cases += [(PROTOCOLS[0], "works, then stalls", fault) for fault in places]
    print(f"Seconds from SIGTERM. The FUSE mount hangs for {HANG_S} s.")
    print(f"{'protocol':14} {'the backend':19} {'the disk':28} detached  exited")
    longest = 0
    for case, times in zip(cases, pool.map(lambda case: ending(*case), cases), strict=True):
        print("{:14} {:19} {:28} {:8.1f} {:7.1f}".format(*case, *times), flush=True)
        longest = max(longest, times[1])
    if longest > MOST_S:
        sys.exit(f"The target of {MOST_S} s is missed")
