"""Names of the `memory` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT

RECLAIM = "memory.reclaim"
MAJOR_FAULT = "memory.major_fault"
#: Samples, one for each 2 MiB or smaller file, of what a cgroup reads into the page cache: anew, and again.
READ_IN = "memory.read_in"
READ_AGAIN = "memory.read_again"

CAUSE = attribute(
    "lens.memory.cause", "string", "`cgroup_reclaim`, `host_reclaim`, `node_reclaim` or `major_fault`."
)

STALL_SPAN = span(
    "memory stall",
    "A thread had to free memory before it could have any, or slept until a page was read in.",
    *(CAUSE, COUNT, BUSY_TIME),
)

RECLAIM_DURATION = metric(
    Metric(
        "lens.memory.reclaim.duration",
        "histogram",
        "s",
        "Time that a thread spent freeing memory.",
        by=(CAUSE,),
        event=RECLAIM,
        measure="duration",
    )
)
MAJOR_FAULTS = metric(
    Metric("lens.memory.major_faults", "counter", "{fault}", "Major page faults.", event=MAJOR_FAULT)
)
MAJOR_FAULT_TIME = metric(
    Metric(
        "lens.memory.major_fault.time",
        "counter",
        "s",
        "Time asleep in major page faults.",
        event=MAJOR_FAULT,
        measure="busy_time",
    )
)

MEM_STALL = verdict_kind("mem_stall", "A workload stalls while it frees memory, as too little is left.")
FAULT_STALL = verdict_kind("fault_stall", "A workload stalls while its memory is read from disk or swap.")
