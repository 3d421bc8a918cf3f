"""What `report --html` costs beside `report`, and what a frame of `top` costs. Needs no privileges.

.venv/bin/python benchmarks/page.py [--megabytes 50 200]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.remove(str(Path(__file__).resolve().parent))  # Where `export` would be a benchmark.

from export import samples
from lab import lens

from otel_lens.export import Exporter
from otel_lens.lang import translator
from otel_lens.model import Interval, Owner, SpanRef
from otel_lens.model.records import Point
from otel_lens.report.top.board import Board
from otel_lens.report.top.layout import Layout, Watching
from otel_lens.semconv import block, cpu, timeline

OWNERS = [Owner(samples.workload(f"service-{n}"), 1000 + n, "python3") for n in range(100)]


def request(end_ns):
    """A trace of its own, with four reads and a time budget."""
    parent, owner = SpanRef(random.randbytes(16), random.randbytes(8)), random.choice(OWNERS)
    start_ns = end_ns - random.randrange(10**7, 10**9)
    for _ in range(4):
        read = samples.READ | {"lens.count": 1, "lens.io.size": 4096, "lens.busy_time": random.random()}
        yield Interval("block read", owner, random.randrange(start_ns, end_ns), end_ns, read, parent)
    parts = {key: random.random() for key in timeline.TIME.values()}
    yield Interval(timeline.BUDGET_SPAN, owner, start_ns, end_ns, parts, parent)


def write(path, megabytes):
    """A host with 100 workloads and 100 spans a second, whose metrics are recorded every 10 s."""
    exporter, tick = Exporter(samples.AGENT, output=path, network=False, metric_interval_s=10), 0
    tallies = [samples.tally(owner=owner) for owner in OWNERS]
    while path.stat().st_size < megabytes * 10**6:
        batch = samples.batch(tick, tallies=tallies)
        batch.intervals = [span for _ in range(20) for span in request(batch.end_ns)]
        exporter.export(batch, [])
        tick += 1
    exporter.close(60)


def report(path, *options):
    command = [lens.COMMAND, "report", path, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    speed = path.stat().st_size / 10**6 / (usage.ru_utime + usage.ru_stime)
    return f"{speed:.0f} MB a CPU-second, peak RSS {usage.ru_maxrss / 1000:.0f} MB"


def frames():
    board, totals = Board(), samples.tally().totals
    layout = Layout(board, Watching("node", [], {}), translator("en"))
    began = time.process_time()
    for second in range(1, 121):
        end_ns = samples.NOW + second * samples.SECOND
        for owner in OWNERS:
            for metric, value in (
                (cpu.TIME, 0.5),
                (cpu.WAIT_DURATION, totals),
                (block.IO, 4096),
                (block.DURATION, totals),
            ):
                board.add(
                    Point(metric, owner.workload, samples.READ, end_ns - samples.SECOND, end_ns, value),
                    second,
                )
        board.forget(second)
        layout.frame(second, [], 150, 50, False)
    each_ms = (time.process_time() - began) / 120 * 1000
    print(f"top, 100 workloads: {each_ms:.1f} ms to gather and lay out a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 200])
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path, page = Path(folder, "recording.jsonl"), Path(folder, "page.html")
            if not (pid := os.fork()):  # A child's peak memory would count what this process holds.
                write(path, megabytes)
                os._exit(0)
            os.waitpid(pid, 0)
            print(f"report of {megabytes} MB: {report(path)}")
            print(f"  with --html: {report(path, '--html', page)}, page {page.stat().st_size / 1000:.0f} kB")
    frames()


if __name__ == "__main__":
    main()
