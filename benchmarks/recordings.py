"""How fast `otel-lens report` reads, and in how much memory. Needs no privileges.

.venv/bin/python benchmarks/recordings.py [--megabytes 100 1000]
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.remove(str(Path(__file__).resolve().parent))  # Where `export` would be the benchmark.

from export import samples

from otel_lens.export import Exporter
from otel_lens.model import Owner

# The peak in getrusage would include that of the parent, from before the exec.
REPORT = """
import sys, time
from otel_lens.cli import main
main(standalone_mode=False)
print(time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


def spans():
    """As from `run`: the same few attributes, and times that never repeat."""
    attributes = samples.READ | {"lens.count": 1, "lens.io.size": 4096}
    return {
        "tallies": [samples.tally()],
        "intervals": [
            samples.interval(
                attributes=attributes | {"lens.busy_time": random.random(), "lens.block.queue_time": number},
                parent=samples.PARENT,
            )
            for number in (random.random() for _ in range(1000))
        ],
    }


def metrics():
    """As from `agent`: 100 workloads whose every total changes."""
    owners = [Owner(samples.workload(f"service-{number}")) for number in range(100)]
    return {"tallies": [samples.tally(owner=owner) for owner in owners]}


def write(path, megabytes, content):
    exporter = Exporter(samples.AGENT, output=path, network=False, metric_interval_s=1)
    for tick in itertools.takewhile(lambda _: path.stat().st_size < megabytes * 10**6, itertools.count()):
        for number, span in enumerate(content.get("intervals", ())):  # `report` would pass over a repeat.
            span.end_ns = samples.NOW + tick * samples.SECOND + number * 10**6
            span.start_ns, span.span_id = span.end_ns - 5 * 10**6, random.randbytes(8)
        exporter.export(samples.batch(tick, **content), [samples.verdict()])
    exporter.close(60)


def report(path):
    """The whole command's time, CPU time and peak memory."""
    began = time.monotonic()
    result = subprocess.run([sys.executable, "-c", REPORT, "report", path], capture_output=True, check=True)
    cpu_s, peak_kb = map(float, result.stderr.split())
    return time.monotonic() - began, cpu_s, peak_kb / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100])
    for megabytes, content in itertools.product(parser.parse_args().megabytes, (spans, metrics)):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "recording.jsonl"), megabytes, content())
            size, (wall_s, cpu_s, peak) = os.path.getsize(path) / 10**6, report(path)
        print(
            f"{size:.0f} MB of {content.__name__}: {size / wall_s:.0f} MB a second, "
            f"{size / cpu_s:.0f} MB a CPU-second, peak RSS {peak:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
