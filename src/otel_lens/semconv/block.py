"""Names of the `block` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE, IO_DIRECTION, SIZE

REQUEST = "block.request"

DEVICE = attribute("system.device", "string", "The disk, as in `/sys/block`.")
OPERATION = attribute("lens.block.operation", "string", "`read`, `write`, `flush` or `discard`.")
QUEUE_TIME = attribute("lens.block.queue_time", "double", "Seconds queued before issue, summed.")
WRITEBACK = attribute("lens.block.writeback", "boolean", "True where the kernel wrote back the page cache.")

SPANS = {
    operation: span(
        f"block {operation}",
        f"A {operation} request, from issue to completion.",
        *(DEVICE, COUNT, SIZE, BUSY_TIME, QUEUE_TIME, WRITEBACK, ERROR_TYPE),
    )
    for operation in ("read", "write", "flush", "discard")
}

IO = metric(
    Metric(
        "lens.block.io",
        "counter",
        "By",
        "Bytes read and written.",
        by=(DEVICE, IO_DIRECTION, WRITEBACK),
        event=REQUEST,
        measure="size",
        requires=(IO_DIRECTION,),
    )
)
DURATION = metric(
    Metric(
        "lens.block.duration",
        "histogram",
        "s",
        "Time from a request's issue to its completion.",
        by=(DEVICE, IO_DIRECTION, OPERATION, WRITEBACK, ERROR_TYPE),
        event=REQUEST,
        measure="duration",
    )
)
QUEUED = metric(
    Metric(
        "lens.block.queue_time",
        "counter",
        "s",
        "Time that requests waited before issue.",
        by=(DEVICE, IO_DIRECTION, OPERATION, WRITEBACK),
        event=REQUEST,
        measure="queue_time",
    )
)

DISK_SLOW = verdict_kind("disk_slow", "Requests to a disk are slow, from a deep queue or a slow device.")
DISK_ERROR = verdict_kind("disk_error", "A request to a disk failed.")
