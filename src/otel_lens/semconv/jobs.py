"""Names of a Slurm job's summary."""

from otel_lens.semconv.catalog import attribute, span
from otel_lens.semconv.common import VERDICT_LEVEL

ENDED = attribute("lens.job.ended", "boolean", "False if the agent stopped while the job still ran.")
PARTIAL = attribute(
    "lens.job.partial",
    "boolean",
    "True if the totals may be too low: the agent started late, stopped early or lost events.",
)
VERDICTS = attribute(
    "lens.job.verdicts", "string[]", "The worst verdict of each kind, worst first, as `LEVEL KIND: SUMMARY`."
)
TOTAL = attribute(
    "lens.job.total.*", "any", "A counter's or histogram's sum over the job, such as `file_io_write`."
)

JOB_SPAN = span(
    "slurm job",
    "A job's stay on one host, sent by `agent` when it ends.",
    *(TOTAL, VERDICT_LEVEL, VERDICTS, ENDED, PARTIAL),
)
