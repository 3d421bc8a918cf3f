"""The name of the span that replaces a parent span that was never sent."""

from otel_lens.semconv.catalog import span

INCOMPLETE = span(
    "incomplete operation",
    "Holds the spans inside a file operation or MPI-IO call that has none itself: it was killed or "
    "interrupted, outlasted the agent, or was over the budget. It ends with the last of them.",
)
