"""What the Python publisher adds to an application, and what its span log costs the agent.

Two processes, one with the publisher and one without, share a CPU and take turns at short batches.
Each figure is the median difference of a pair, in CPU time. Exits 1 if a target is missed.
"""

import asyncio
import os
import statistics
import sys
import time
from functools import partial

import measure
from measure import ask

PAIRS = 41
TARGETS = {"attach": 2.0, "use_span": 2.0, "asyncio_switch": 1.0, "uvloop_switch": 1.0}


def worker():
    import uvloop
    from opentelemetry import context, trace
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider().get_tracer("benchmark")
    outer, inner = tracer.start_span("outer"), tracer.start_span("inner")

    def timed(action, count):
        start = time.thread_time_ns()
        for _ in range(count):
            action()
        return (time.thread_time_ns() - start) / count

    def nested(action, count):
        with trace.use_span(outer):
            return timed(action, count)

    def use_span():
        with trace.use_span(inner):
            pass

    def whole_span():
        with tracer.start_as_current_span("span"):
            pass

    def switches(new_loop, tasks=100, steps=100):
        async def task(span):
            with trace.use_span(span):
                for _ in range(steps):
                    await asyncio.sleep(0)

        async def main():
            await asyncio.gather(*map(task, spans))

        loop, spans = new_loop(), [tracer.start_span("task") for _ in range(tasks)]
        cost = timed(lambda: loop.run_until_complete(main()), 1) / (tasks * steps)
        loop.close()
        return cost

    inner_context = trace.set_span_in_context(inner)
    cases = {
        "attach": lambda: nested(lambda: context.detach(context.attach(inner_context)), 10_000),
        "use_span": lambda: nested(use_span, 3000),
        "asyncio_switch": lambda: switches(asyncio.new_event_loop),
        "uvloop_switch": lambda: switches(uvloop.new_event_loop),
        "whole_span": lambda: nested(whole_span, 500),
    }
    for line in sys.stdin:
        print(cases[line.strip()]() / 1000, flush=True)


def main():
    from otel_lens import context

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    command = [sys.executable, __file__, "worker"]
    missed = False
    with (
        measure.worker(command) as plain,
        measure.worker(command, context.environment(os.environ)) as publishing,
    ):
        print(f"{'µs':16}{'without':>9}{'added':>8}{'quartiles':>16}{'target':>8}")
        for case in [*TARGETS, "whole_span"]:
            bare, costs = measure.alternate(PAIRS, partial(ask, plain, case), partial(ask, publishing, case))
            low, added, high = statistics.quantiles(measure.added(costs, bare))
            without = statistics.median(bare)
            print(f"{case:16}{without:9.2f}{added:8.2f}{low:8.2f}{high:8.2f}{TARGETS.get(case, ''):>8}")
            missed |= case in TARGETS and added >= TARGETS[case]
    return missed


if __name__ == "__main__":
    sys.exit(worker() if sys.argv[1:] == ["worker"] else main())
