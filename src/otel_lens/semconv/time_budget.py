"""Names of the time budget."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind

_PARTS = {
    "cpu": "on a CPU, outside CUDA copies and syncs",
    "runqueue": "ready to run, and waiting for a CPU",
    "disk": "blocked on a file or a disk",
    "network": "blocked on a socket",
    "lock": "blocked on a lock, the GIL, a condition or another thread",
    "sleep": "asleep on a timer",
    "memory": "blocked in reclaim, a page fault or a change of mappings",
    "gpu_copy": "copying to or from a GPU",
    "gpu_sync": "waiting for a GPU",
    "await": "current on no thread, as in an `await`",
    "other": "blocked on anything else or, in a partial budget, not accounted for",
}
#: The attribute of each part.
TIME = {part: attribute(f"lens.time.{part}", "double", f"Seconds {doc}.") for part, doc in _PARTS.items()}
PARTIAL = attribute("lens.time.partial", "boolean", "True if only some of the span's waits are known.")
SUMMARY = attribute("lens.budget.summary", "string", "The parts of 1% or more, largest first.")
PART = attribute("lens.time.part", "string", "A part of the time budget, such as `disk`.")

SHARED = attribute("lens.shared", "boolean", "Marks work that may have served other spans too.")
SHARED_WINDOW = attribute(
    "lens.shared.window", "double", "The seconds, around the span, that the sums cover."
)
SHARED_PROCESSES = attribute("lens.shared.processes", "string[]", "The busiest processes, at most five.")
SHARED_CPU = attribute("lens.shared.cpu_time", "double", "Their seconds on a CPU, and the other processes'.")
SHARED_COUNT = attribute("lens.shared.<activity>.count", "int", "Events, such as of `block.read`.")
SHARED_TIME = attribute("lens.shared.<activity>.time", "double", "Seconds, summed over those events.")
SHARED_SIZE = attribute("lens.shared.<activity>.size", "int", "Bytes, summed over those events.")

BUDGET_SPAN = span("time budget", "Where an application span's time went.", SUMMARY, *TIME.values(), PARTIAL)
SHARED_SPAN = span(
    "shared work",
    "What the container did while an application span's work was done elsewhere.",
    *(SHARED, SHARED_WINDOW, SHARED_PROCESSES, SHARED_CPU, SHARED_COUNT, SHARED_TIME, SHARED_SIZE),
)

SPAN_TIME = metric(
    Metric("lens.span.time", "counter", "s", "The time budgets of each process's outermost spans.", (PART,))
)

TIME_BUDGET = verdict_kind("time_budget", "One cause other than computing takes half or more of a slow span.")
