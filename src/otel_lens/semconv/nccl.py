"""Names of the `nccl` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span
from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE, SIZE

#: Calls, by OPERATION, RANK and ERROR_TYPE. They return once their work is queued on the GPU.
CALL = "nccl.call"

OPERATION = attribute("lens.nccl.operation", "string", "Such as `all_reduce`, `send` or `group_end`.")

SPAN = span(
    "nccl <operation>",
    "An NCCL call, until its work is queued.",
    *(OPERATION, RANK, COUNT, SIZE, BUSY_TIME, ERROR_TYPE),
)

CALLS = metric(Metric("lens.nccl.calls", "counter", "{call}", "Calls.", (OPERATION, RANK, ERROR_TYPE), CALL))
IO = metric(
    Metric("lens.nccl.io", "counter", "By", "Bytes that calls name.", (OPERATION, RANK), CALL, "size")
)
TIME = metric(
    Metric("lens.nccl.time", "counter", "s", "Time inside calls.", (OPERATION, RANK), CALL, "busy_time")
)
