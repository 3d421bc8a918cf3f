"""Names that every signal shares, and the agent's own."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span

SCOPE_NAME = "otel-lens"

#: Histogram bounds in nanoseconds: 1-2-5 from 1 µs to 100 s. Bucket i is (bound i-1, bound i].
BOUNDS_NS = (*(step * 10**power for power in range(3, 11) for step in (1, 2, 5)), 10**11)

PID = attribute("process.pid", "int", "The process, in the agent's pid namespace.")
EXECUTABLE = attribute("process.executable.name", "string", "The base name of the process's executable.")
TID = attribute("lens.thread.tid", "int", "The kernel's id of the thread, in the agent's pid namespace.")
EXIT_CODE = attribute("process.exit.code", "int", "The command's exit status; 128+N for signal N.")
ERROR_TYPE = attribute("error.type", "string", "The errno's name, such as `ECONNREFUSED`. Absent on success.")
COUNT = attribute("lens.count", "int", "How many events the span stands for.")
SIZE = attribute("lens.io.size", "int", "Bytes, summed over the span's events.")
BUSY_TIME = attribute("lens.busy_time", "double", "Seconds, summed over the span's events.")
IO_DIRECTION = attribute("disk.io.direction", "string", "`read` or `write`. Absent for flushes and discards.")
CPU_MODE = attribute("cpu.mode", "string", "`user` or `system`.")
OVERFLOW = attribute("otel.metric.overflow", "boolean", "Marks the series that takes what is past a limit.")

PROBE = attribute("lens.probe", "string", "The probe, or `agent` or `export` for what is no probe's.")
DROP_REASON = attribute("lens.drop.reason", "string", "Why something was dropped.")

VERDICT_EVENT = "lens.verdict"
VERDICT_KIND = attribute("lens.verdict.kind", "string", "Which rule spoke.")
VERDICT_LEVEL = attribute("lens.verdict.level", "string", "`ok`, `caution` or `warning`.")
VERDICT_SUMMARY = attribute("lens.verdict.summary", "string", "One sentence, with its numbers.")
VERDICT_NEXT_STEP = attribute("lens.verdict.next_step", "string", "Something to do or type.")
VERDICT_CULPRIT = attribute("lens.verdict.culprit", "string[]", "Who or what is responsible.")
VERDICT_EVIDENCE = attribute("lens.verdict.evidence.*", "any", "The figures that the verdict rests on.")
VERDICT_CAUSED_BY = attribute("lens.verdict.caused_by", "string", "The kind of a deeper verdict.")
VERDICT_CASE = attribute("lens.verdict.case", "string", "Which of its kind's wordings the verdict uses.")
VERDICT_LOSSY = attribute("lens.verdict.lossy", "boolean", "True if events were lost while it was judged.")
INCIDENT_ID = attribute("lens.incident.id", "string", "The same on every verdict of one incident.")
INCIDENT_STATE = attribute("lens.incident.state", "string", "`opened`, `raised` or `closed`.")

VERDICT_SPAN = span(
    "verdict <kind>",
    "Bears one verdict, as an event named `lens.verdict`, and links to example spans.",
    VERDICT_KIND,
    VERDICT_LEVEL,
    VERDICT_SUMMARY,
    VERDICT_NEXT_STEP,
)

VERDICTS = metric(Metric("lens.verdicts", "counter", "{verdict}", "Verdicts.", (VERDICT_KIND, VERDICT_LEVEL)))
VERDICT_COST = metric(
    Metric("lens.verdict.cost", "counter", "s", "Time lost to cautions and warnings.", (VERDICT_KIND,))
)
INCIDENTS_OPEN = metric(
    Metric("lens.incidents.open", "gauge", "{incident}", "Open incidents.", (VERDICT_KIND, VERDICT_LEVEL))
)
DROPPED = metric(
    Metric("lens.agent.dropped", "counter", "{item}", "Events, spans or points lost.", (PROBE, DROP_REASON))
)
