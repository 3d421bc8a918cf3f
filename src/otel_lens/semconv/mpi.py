"""Names of the `mpi` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span
from otel_lens.semconv.collectives import RANK
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE, SIZE

#: Calls, by JOB, RANK, OPERATION, KIND, SIZING and ERROR_TYPE.
CALL = "mpi.call"
#: A rank's work between two collectives, by JOB and RANK. Its duration leaves out waits for other ranks and
#: for a CPU. Its size is the CPU time in it, in nanoseconds.
WORK = "mpi.work"

JOB = attribute("lens.mpi.job.id", "string", "What the launcher calls the job.")
OPERATION = attribute(
    "lens.mpi.operation", "string", "The function in lower case, such as `allreduce` or `file_write_at`."
)
KIND = attribute(
    "lens.mpi.kind", "string", "`point` (to point), `collective`, `file`, `file_collective` or `init`."
)
SIZING = attribute(
    "lens.mpi.sizing",
    "string",
    "`exact`; `capacity` if the size is that of a receive's buffer; `unknown` if there is none to be had. "
    "Absent for a call that moves no data or failed.",
)

SPAN = span(
    "mpi <operation>",
    "An MPI call, until it returns.",
    *(JOB, RANK, OPERATION, KIND, COUNT, SIZE, SIZING, BUSY_TIME, ERROR_TYPE),
)
RANK_SPAN = span("mpi rank <rank>", "A rank, from its first MPI call to its last.", JOB, RANK)
JOB_SPAN = span("mpi job", "The root of an MPI job's trace. The agent that watches rank 0 sends it.", JOB)

CALLS = metric(Metric("lens.mpi.calls", "counter", "{call}", "Calls.", (OPERATION, RANK, ERROR_TYPE), CALL))
IO = metric(
    Metric(
        "lens.mpi.io", "counter", "By", "Bytes of calls.", (OPERATION, RANK, SIZING), CALL, "size", (SIZING,)
    )
)
TIME = metric(
    Metric("lens.mpi.time", "counter", "s", "Time inside calls.", (OPERATION, RANK), CALL, "busy_time")
)
