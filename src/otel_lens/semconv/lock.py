"""Names of the `lock` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT

WAIT = "lock.wait"

KIND = attribute(
    "lens.lock.kind", "string", "`application`, `kernel_mutex`, `kernel_rwsem` or `kernel_other`."
)

WAIT_SPAN = span("lock wait", "A thread's sleep while another holds a lock.", KIND, COUNT, BUSY_TIME)

WAIT_DURATION = metric(
    Metric(
        "lens.lock.wait.duration",
        "histogram",
        "s",
        "Time asleep, waiting for a lock.",
        by=(KIND,),
        event=WAIT,
        measure="duration",
    )
)

LOCK_WAIT = verdict_kind("lock_wait", "Threads spend their time waiting for locks.")
