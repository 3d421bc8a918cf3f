"""Names of the `process` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE, EXIT_CODE
from otel_lens.semconv.run import ROLE

EXEC = "process.exec"
EXIT = "process.exit"

OUTCOME = attribute(
    "lens.process.outcome",
    "string",
    "`success`, `failure` (a non-zero exit), `crash`, or `signal` (any other).",
)
SIGNAL = attribute("lens.process.signal", "string", "The signal that ended the process, such as `SIGSEGV`.")
PARENT_PID = attribute("process.parent_pid", "int", "The parent at the exit, in the agent's pid namespace.")
ARGUMENTS = attribute("process.command_args", "string[]", "Only with the setting `process.arguments`.")
OOM_SCOPE = attribute(
    "lens.oom.scope",
    "string",
    "What ran out of memory: `cgroup`, or `host`, which covers bound NUMA nodes too.",
)
FAULT_TYPE = attribute("system.paging.fault.type", "string", "`minor`, or `major` if the page was read in.")

LIFE_SPAN = span(
    "process",
    "A process, from its fork to its exit. It failed if it crashed or was killed for want of memory.",
    *(OUTCOME, EXIT_CODE, SIGNAL, PARENT_PID, ARGUMENTS, COUNT, BUSY_TIME, ERROR_TYPE),
)

EXECS = metric(Metric("lens.process.execs", "counter", "{exec}", "Programs started.", event=EXEC))
LIFETIME = metric(
    Metric(
        "lens.process.lifetime",
        "histogram",
        "s",
        "Time from fork to exit.",
        by=(OUTCOME, SIGNAL),
        event=EXIT,
        measure="duration",
        failure=OUTCOME,
    )
)
OOM_KILLS = metric(
    Metric("lens.process.oom_kills", "counter", "{process}", "Victims of the OOM killer.", by=(OOM_SCOPE,))
)
FAULTS = metric(Metric("process.paging.faults", "counter", "{fault}", "Page faults.", (FAULT_TYPE, ROLE)))
SEEN = metric(Metric("lens.process.seen", "counter", "{process}", "Under `run`: processes.", (ROLE,)))

CRASH = verdict_kind("crash", "A process died of a fault of its own, or aborted.")
CRASH_LOOP = verdict_kind("crash_loop", "A program keeps crashing.")
OOM_KILL = verdict_kind(
    "oom_kill", "The kernel killed a process because its cgroup or the host had no memory."
)
KILLED = verdict_kind("killed", "SIGKILL ended the command of `run`, or one process of a living workload.")
MEMORY_GROWTH = verdict_kind("memory_growth", "A process's memory keeps climbing, and will soon run out.")
