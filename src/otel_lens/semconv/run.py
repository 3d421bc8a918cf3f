"""Names of what `run` says about its command and that command's processes. Any signal may import them."""

from otel_lens.semconv.catalog import Metric, attribute, metric
from otel_lens.semconv.timeline import PART

ROLE = attribute(
    "lens.process.role",
    "string",
    "Under `run`: a process's program and script, its rank, and whether it was forked with no exec.",
)

#: Processes of one executable share a resource, so only the role tells a launcher from its workers. Report
#: it as `Reading(PROCESS_TIME, owner.workload, {PART: part, ROLE: owner.role}, seconds)`.
PROCESS_TIME = metric(
    Metric(
        "lens.process.time",
        "counter",
        "s",
        "Under `run`: where the time of each process's main thread went.",
        (PART, ROLE),
    )
)
