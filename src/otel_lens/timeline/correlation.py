"""Explains, for `check --pid`, whether the agent would find a process's own spans."""

from otel_lens.model import LensError
from otel_lens.timeline import process_context, thread_context
from otel_lens.workload import mappings, procfs, traceparent
from otel_lens.workload.failure import process_gone

_FOR_PYTHON = (
    "Give it an OpenTelemetry SDK TracerProvider, and start it with `otel-lens run --` or "
    "`opentelemetry-instrument`, or call `otel_lens.context.publish()`"
)
_FOR_OTHERS = (
    "Use a tracing library that publishes the OpenTelemetry thread context, or start it with TRACEPARENT set"
)


def explain(pid: int) -> tuple[str, str | None]:
    """Returns how the agent would find the process's spans, and a remedy if that could be better.

    Raises LensError if it would find none.
    """
    pid = procfs.process_of(pid)
    mapped = mappings.read(pid)
    if published := process_context.read(pid, mapped):
        published.require_thread_context()
        service = published.resource.get("service.name", "no name")
        library = thread_context.locate(pid, mapped).library
        return f"it publishes each thread's span as `{service}`, through {library}", None

    remedy = _FOR_PYTHON if any("python" in mapping.name for mapping in mapped) else _FOR_OTHERS
    try:
        text = procfs.environment(pid).get("TRACEPARENT")
        parent = traceparent.parse(text)
    except OSError:
        raise process_gone(pid) from None
    except ValueError:
        raise LensError(
            "It publishes no context, and its TRACEPARENT is malformed",
            "Write that as 00-<32 hex digits>-<16 hex digits>-01, in lower case",
        ) from None
    if parent:
        return "it publishes no context, so all its events go under the span in its TRACEPARENT", remedy
    if text:
        raise LensError("It publishes no context, and its TRACEPARENT is not sampled", "End that with -01")
    raise LensError("It publishes no context and has no TRACEPARENT", remedy)
