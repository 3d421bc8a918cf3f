"""Names of the `cpu` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT, CPU_MODE

#: Its events are waits in a run queue, one for each time that a thread got a CPU.
WAIT = "cpu.wait"

HOLDER = attribute(
    "lens.cpu.holder", "string", "The name of a process that held the CPU meanwhile.", may_name_others=True
)
THROTTLED = attribute("lens.cpu.throttled", "boolean", "True if a cgroup's CPU quota caused the wait.")

WAIT_SPAN = span(
    "cpu wait", "A thread was ready to run, and had no CPU.", COUNT, BUSY_TIME, HOLDER, THROTTLED
)

WAIT_DURATION = metric(
    Metric(
        "lens.cpu.wait.duration",
        "histogram",
        "s",
        "Time from being ready to run to getting a CPU.",
        event=WAIT,
        measure="duration",
    )
)
TIME = metric(Metric("lens.cpu.time", "counter", "s", "Time on a CPU.", by=(CPU_MODE,)))
THROTTLED_TIME = metric(
    Metric("lens.cpu.throttled.time", "counter", "s", "The part of the wait that a CPU quota caused.")
)

CPU_WAIT = verdict_kind("cpu_wait", "A workload is ready to run, and others hold the CPU.")
CPU_THROTTLED = verdict_kind("cpu_throttled", "A cgroup's CPU quota keeps a workload from running.")
THREAD_OVERSUBSCRIPTION = verdict_kind(
    "thread_oversubscription", "Native thread pools run more threads than the workload has CPUs."
)
