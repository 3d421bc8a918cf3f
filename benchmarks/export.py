"""What export costs. Needs no privileges, and sends to loopback only.

.venv/bin/python benchmarks/export.py [--idle-seconds 20]
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.remove(str(Path(__file__).resolve().parent))  # Where `export` would be this file.

from export import samples


def memory_mb(field):
    """Its own, since importing `measure` would add to what it reports."""
    return (
        int(Path("/proc/self/smaps_rollup").read_text().partition(f"\n{field}:")[2].split()[0]) * 1024 / 1e6
    )


def spans(count):
    """As a probe gives them: the same few attributes, and times that never repeat."""
    return [
        samples.interval(
            attributes=samples.READ
            | {"lens.count": 1, "lens.io.size": 4096, "lens.busy_time": random.random()}
            | {"lens.block.queue_time": random.random()},
            parent=samples.PARENT,
            event="block.request",
            longest_ns=random.randrange(10**7),
        )
        for _ in range(count)
    ]


def best_cpu_s(work):
    def once():
        began = time.process_time()
        work()
        return time.process_time() - began

    return min(once() for _ in range(5))


def encode():
    from otel_lens.export import otlp_json, otlp_proto
    from otel_lens.export.encoding import CUMULATIVE, Packer

    given = spans(5000)

    def ours(encoding):
        return lambda: list(Packer(encoding, {}, CUMULATIVE).spans((span, None) for span in given))

    for name, work in {"protobuf": ours(otlp_proto), "JSON": ours(otlp_json)}.items():
        print(f"encode a span, {name}: {best_cpu_s(work) / len(given) * 1e6:.1f} µs")


def idle(seconds):
    """A tick a second and metrics every 10 s: first with a span in each tick, then with nothing."""
    began = time.perf_counter()
    from otel_lens.export import Exporter

    exporter = Exporter(samples.AGENT, output=None, network=True, metric_interval_s=10)
    ready_s, ticks = time.perf_counter() - began, itertools.count()

    def share_of_a_core(count):
        began = time.process_time()
        for tick in itertools.islice(ticks, int(seconds)):
            exporter.export(
                samples.batch(tick, tallies=[samples.tally()] * count, intervals=spans(count)), []
            )
            time.sleep(1)
        return (time.process_time() - began) / int(seconds)

    print(
        f"{os.environ['OTEL_EXPORTER_OTLP_PROTOCOL']}: ready in {ready_s:.2f} s, "
        f"{share_of_a_core(1):.2%} of a core at a span a second, {share_of_a_core(0):.2%} idle, "
        f"PSS {memory_mb('Pss'):.1f} MB, RSS {memory_mb('Rss'):.1f} MB"
    )
    exporter.close(5)


def in_a_fresh_process(seconds, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run(
        [sys.executable, __file__, "--idle-only", f"--idle-seconds={seconds}"],
        env=env | variables,
        check=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idle-seconds", type=int, default=20)
    parser.add_argument("--idle-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.idle_only:
        return idle(options.idle_seconds)

    from lab.receiver import Receiver

    encode()
    for protocol in "http/protobuf", "grpc":
        with Receiver(protocol) as receiver:
            in_a_fresh_process(options.idle_seconds, **receiver.env)


if __name__ == "__main__":
    main()
