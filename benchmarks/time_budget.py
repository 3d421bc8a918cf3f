"""What the time budget costs: the agent's CPU time at two rates of quick spans, and for each slow one."""

import contextlib
import os
import sys
import time

import measure
from lab import netns
from measure import Row, Target, cpu_ns

from otel_lens import context

RATES = 1_000, 50_000
ROUNDS, TURN_S = 6, 2

#: Makes spans at the rate that it is told, for a turn, and answers with the rate that it reached. The SDK is
#: too slow for the higher rate, so the quick spans are one object, which the publisher is told of again.
WORKLOAD = f"""
import asyncio, sys, time
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider
tracer = TracerProvider().get_tracer("benchmark")
from _otel_lens_publisher import native
span = tracer.start_span("quick")
inside = trace.set_span_in_context(span)
span._start_time = None
ending = next(cell.cell_contents for cell in span.end.__closure__ if type(cell.cell_contents) is set)

def quick(rate):
    began, count = time.monotonic(), 0
    while (now := time.monotonic() - began) < {TURN_S}:
        if count > rate * now:
            time.sleep(0.001)
            continue
        span._start_time = None
        native.starting(span, None)
        span._start_time = time.time_ns()
        token = context.attach(inside)
        if count % 20 == 0:
            time.sleep(1e-6)
        context.detach(token)
        assert native.ending(span, time.time_ns(), None)
        ending.clear()
        count += 1
    return count / now

async def slow():
    async def client():
        for _ in range({TURN_S} * 40):
            with tracer.start_as_current_span("slow"):
                time.sleep(1e-6)
                await asyncio.sleep(0.024)
    await asyncio.gather(*(client() for _ in range(20)))
    return {TURN_S} * 40 * 20

print(0, flush=True)
for line in sys.stdin:
    print(quick(int(line)) if int(line) else asyncio.run(slow()), flush=True)
"""


def rows():
    with contextlib.ExitStack() as stack:
        stack.enter_context(netns.entered())
        backend = stack.enter_context(measure.backend())
        app = stack.enter_context(
            measure.worker([sys.executable, "-c", WORKLOAD], context.environment(os.environ))
        )
        app.stdout.readline()
        agent = stack.enter_context(measure.agent("--pid", app.pid, env=backend))

        def turn(rate):
            """Returns the agent's share of a core, the seconds taken, and the workload's answer."""
            began, before = time.monotonic(), cpu_ns(agent.pid)
            answer = measure.ask(app, rate)
            seconds = time.monotonic() - began
            return (cpu_ns(agent.pid) - before) / 1e9 / seconds, seconds, answer

        turn(RATES[0])
        few, many = measure.alternate(ROUNDS, *(lambda rate=rate: turn(rate) for rate in RATES))
        slow = [turn(0) for _ in range(ROUNDS + 1)][1:]
    shares = [[share for share, _, _ in turns] for turns in (few, many)]
    base = measure.median(shares[0], "{:.2%}")
    yield Row(
        f"The agent's CPU at {min(rate for *_, rate in many):,.0f} quick spans a second: "
        f"{measure.median(shares[1]).value:.2%} of a core",
        f"{RATES[0]:,} a second: {base.value:.2%}",
        measure.ratio(shares[1], shares[0]),
        Target("at most", 1.25),
        "CPU time",
    )
    each = [(share - base.value) * seconds / spans * 1e6 for share, seconds, spans in slow]
    yield Row(
        "The agent, for a span that gets a budget", "", measure.median(each, "{:.0f} µs"), None, "CPU time"
    )


if __name__ == "__main__":
    measure.show(rows())
