"""Names of the agent's metrics about itself, which are on its own resource."""

from otel_lens.semconv.catalog import Metric, attribute, metric
from otel_lens.semconv.common import CPU_MODE, DROPPED, PROBE
from otel_lens.semconv.run import ROLE

STATE = attribute("lens.probe.state", "string", "`on`, `limited` (some of it is unseen here) or `off`.")
REASON = attribute("lens.probe.reason", "string", "Why the probe is limited or off.")

HEARTBEAT = metric(
    Metric("lens.agent.heartbeat", "counter", "{tick}", "Turns of the loop, one a second. Not under `run`.")
)
PROBE_STATUS = metric(
    Metric(
        "lens.agent.probe.status",
        "gauge",
        "{probe}",
        "1 for the state that a probe is in, and 0, once, for one that it has left.",
        (PROBE, STATE, REASON),
    )
)
PROBE_TIME = metric(
    Metric(
        "lens.agent.probe.time",
        "counter",
        "s",
        "Time in a probe's programs, while the kernel keeps statistics (`health.probe_cost`).",
        (PROBE,),
    )
)
PROBE_RUNS = metric(
    Metric("lens.agent.probe.runs", "counter", "{run}", "Runs of those programs, likewise.", (PROBE,))
)
CPU_TIME = metric(Metric("process.cpu.time", "counter", "s", "The agent's own time on a CPU.", (CPU_MODE,)))
#: The `process` probe reports this one for each workload too.
MEMORY = metric(
    Metric(
        "process.memory.usage",
        "updowncounter",
        "By",
        "Resident memory, summed over a workload's processes. On the agent's resource, its own.",
        (ROLE,),
    )
)

#: The metrics that describe the agent, and not the workloads that it watches.
OWN_METRICS = (DROPPED, HEARTBEAT, PROBE_STATUS, PROBE_TIME, PROBE_RUNS, CPU_TIME)
