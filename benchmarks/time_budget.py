"""What the time budget costs: the agent's CPU time for each span, and the hooks' for each context switch.

Hook times are the kernel's own run-time statistics, over the whole host, so run this on a quiet one.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import time

from otel_lens import config, context
from otel_lens.loader.libbpf import checked, library
from otel_lens.sensor.scope import Targets
from otel_lens.sensor.sensor import Sensor

#: The places of `run_time_ns` and `run_cnt` among the 64-bit words of bpf_prog_info.
RUN_TIME, RUN_COUNT = 24, 25

PRELUDE = """
import asyncio, os, time
from opentelemetry.sdk.trace import TracerProvider
span = TracerProvider().get_tracer("benchmark").start_as_current_span
def ping_pong(turns):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    (to_child, ping), (to_parent, pong) = os.pipe(), os.pipe()
    child = not os.fork()
    for _ in range(turns):
        os.write(pong if child else ping, b"x")
        os.read(to_child if child else to_parent, 1)
    os._exit(0) if child else os.wait()
"""
#: How many spans each makes, and how.
SPANS = {
    "short span": (40_000, "for _ in range(40_000):\n with span('a'): pass"),
    "short span that waits": (20_000, "for _ in range(20_000):\n with span('a'): time.sleep(1e-5)"),
    "span with a budget, in asyncio": (
        10_000,
        "async def one():\n for _ in range(200):\n  with span('a'): await asyncio.sleep(0.011)\n"
        "async def main(): await asyncio.gather(*(one() for _ in range(50)))\n"
        "asyncio.run(main())",
    ),
}


def run(sensor, code, *, watched=True):
    """Returns the CPU time that reading took."""
    env = context.environment(sensor.environment(os.environ))
    with sensor.scope.launching() if watched else contextlib.nullcontext():
        process = subprocess.Popen([sys.executable, "-c", PRELUDE + code], env=env if watched else None)
    spent = 0
    while process.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        began = time.thread_time_ns()
        batch = sensor.read()
        spent += time.thread_time_ns() - began
        assert all(drop.reason == "span_budget" for drop in batch.drops), batch.drops
    return spent


def hooks(sensor):
    """The run time of all the probe's programs, and the runs of the busiest, which is the switch's."""
    infos = []
    for fd in sensor.shared.kernel._attached["time_budget"]:
        infos.append(info := (ctypes.c_uint64 * (RUN_COUNT + 1))())
        library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(ctypes.sizeof(info))))
    return sum(info[RUN_TIME] for info in infos), max(info[RUN_COUNT] for info in infos)


def main():
    settings = config.load(None, {}, {"probes": ["time_budget"]}, config.RUN_DEFAULTS)
    with contextlib.closing(Sensor(settings, Targets())) as sensor:
        for name, (count, code) in SPANS.items():
            print(f"agent, {name}: {run(sensor, code) / count / 1000:.1f} µs")
        statistics = checked(library().bpf_enable_stats(0))
        for name, code, watched in (
            ("a process that is not watched", "ping_pong(100_000)", False),
            ("a thread in a span, to one in none and back", "with span('a'): ping_pong(100_000)", True),
        ):
            before = hooks(sensor)
            run(sensor, code, watched=watched)
            spent, switches = (now - then for now, then in zip(hooks(sensor), before, strict=True))
            print(f"hooks, {name}: {spent / switches:.0f} ns a switch")
        os.close(statistics)


if __name__ == "__main__":
    main()
