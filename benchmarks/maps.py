"""The kernel memory in the maps of an agent with the default probes, which watches an idle process.

`python benchmarks/maps.py`, as root, also lists the maps. The figures are the kernel's own, which are exact
from Linux 6.4. The process publishes its spans, so that the time budget is at work too.
"""

import sys
import time

import measure
from lab import netns, run_time
from measure import Estimate, Row, Target

import otel_lens.context

IDLE = """
import sys
from opentelemetry.sdk.trace import TracerProvider
with TracerProvider().get_tracer("benchmark").start_as_current_span("idle"):
    print(flush=True)
    sys.stdin.read()
"""


def megabytes_by_map():
    env = {"PYTHONPATH": str(otel_lens.context.FOLDER)}
    with (
        netns.entered(),
        measure.backend() as backend,
        measure.worker([sys.executable, "-c", IDLE], env) as idle,
    ):
        idle.stdout.readline()
        with measure.agent("--pid", idle.pid, env=backend) as agent:
            time.sleep(3)
            held = run_time.descriptors(agent.pid)
            sizes = {int(one["map_id"]): int(one["memlock"]) for one in held if "map_type" in one}
            return [(size / 1e6, run_time.name_of("map", number)) for number, size in sizes.items()]


def rows(sizes=None):
    total = sum(size for size, _ in sizes or megabytes_by_map())
    estimate = Estimate(total, total, total, "{:.1f} MB")
    yield Row("Kernel maps, idle", "", estimate, Target("at most", 16), "the kernel's count")


if __name__ == "__main__":
    measure.show(rows(sizes := megabytes_by_map()))
    print()
    for size, name in sorted(sizes, reverse=True):
        print(f"{size:7.3f} MB  {name}")
