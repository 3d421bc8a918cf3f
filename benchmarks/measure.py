"""What the benchmarks share: clocks, memory, taking turns, intervals and the table of results.

Importing it puts the tests' `lab` on the path, and clears the user's own settings.
"""

import contextlib
import http.server
import math
import operator
import os
import re
import resource
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from lab import lens

if "LENS_BENCHMARK" not in os.environ:  # a benchmark's own children are given settings
    lens.forget_users_settings()
    lens.fail_fast()
    os.environ |= {"LENS_BENCHMARK": "1", "OTEL_LENS_FILE_HOOKS": "syscalls"}  # function hooks are for guests


def cpu_ns(*pids):
    """From each process's CPU clock, whose id is that of clock_getcpuclockid(3)."""
    return sum(time.clock_gettime_ns(~pid << 3 | 2) for pid in pids)


def children_cpu_s():
    """Of the children that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def megabytes(pid, field):
    """`field` is "Pss" or "Rss"."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.search(rf"^{field}: *(\d+)", rollup, re.MULTILINE)[1]) * 1024 / 1e6


def pinned(*command):
    return ["taskset", "-c", str(max(os.sched_getaffinity(0))), *command]


@contextlib.contextmanager
def started(command, env=None, **options):
    """A process that lasts as long as the block. `env` adds variables."""
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def worker(command, env=None, **options):
    """A process that answers each line with a number: see `ask`."""
    return started(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def ask(process, *words):
    print(*words, file=process.stdin, flush=True)
    return float(process.stdout.readline())


@contextlib.contextmanager
def agent(*options, env, command=(lens.COMMAND,)):
    """`otel-lens agent`, ready, with every probe that it was to load."""
    with worker([*command, "agent", *map(str, options)], env, stderr=subprocess.PIPE) as process:
        log = ""
        while "ready" not in log:
            line = process.stderr.readline()
            assert line, log
            log += line
        assert "probe is off" not in log, log
        try:
            yield process
        finally:  # its log says why, if the block failed because it had ended
            process.terminate()
            log += process.stderr.read()
            assert process.wait() == 0, log


@contextlib.contextmanager
def backend():
    """Accepts OTLP on loopback at the least cost. Yields the variables that lead to it."""

    class Discarding(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Discarding) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def alternate(rounds, *turns):
    """Each function's results. Every other round runs them backwards, so that drift favours none."""
    results = [[] for _ in turns]
    for number in range(rounds):
        for turn, kept in list(zip(turns, results, strict=True))[:: -1 if number % 2 else 1]:
            kept.append(turn())
    return results


def added(values, bare):
    return [value - base for value, base in zip(values, bare, strict=True)]


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float
    form: str = "{:.2f}×"

    def __str__(self):
        value, low, high = map(self.form.format, self[:3])
        return value if low == high else f"{value} ({low} to {high})"


def median(values, form="{:.2f}×"):
    """Its interval is the sign test's, which assumes no distribution and needs at least 6 values."""
    count = len(values := sorted(values))
    outside = 0
    while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
        outside += 1
    assert count >= 6
    return Estimate(statistics.median(values), values[outside], values[-1 - outside], form)


def mean(values, form):
    """With Student's interval, for the few values that a slow measure gives: from 2 to 6."""
    student = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571}[len(values)]
    middle, reach = statistics.mean(values), student * statistics.stdev(values) / len(values) ** 0.5
    return Estimate(middle, middle - reach, middle + reach, form)


def ratio(values, others):
    """The median of the pairs' ratios. Where noise leaves nothing of the other, that pair's is infinite."""
    return median(a / b if b > 0 else math.inf for a, b in zip(values, others, strict=True))


def slowdown(times, bare):
    return median((time / base - 1 for time, base in zip(times, bare, strict=True)), "{:.2%}")


def microseconds(nanoseconds):
    return f"{statistics.median(nanoseconds) / 1000:,.2f} µs"


class Target(NamedTuple):
    #: "under", "at most" or "at least".
    side: str
    bound: float

    def judge(self, estimate):
        meets = {"under": operator.lt, "at most": operator.le, "at least": operator.ge}[self.side]
        ends = meets(estimate.low, self.bound) + meets(estimate.high, self.bound)
        return ("**missed**", "too noisy to tell", "met")[ends]


class Row(NamedTuple):
    what: str
    beside: str
    estimate: Estimate
    target: Target | None
    method: str

    def __str__(self):
        target = result = ""
        if self.target:
            bound = re.sub(r"(\.\d*[1-9])0+|\.0+(?!\d)", r"\1", self.estimate.form.format(self.target.bound))
            target, result = f"{self.target.side} {bound}", self.target.judge(self.estimate)
        return f"| {self.what} | {self.beside} | {self.estimate} | {target} | {result} | {self.method} |"


def show(*groups):
    """Prints one Markdown table, each row as it comes."""
    print("| Measure | Beside | Result (95% interval) | Target | Outcome | Method |\n" + "|---" * 6 + "|")
    for rows in groups:
        for row in rows:
            print(row, flush=True)
