"""What the report says when none of an application's spans was found."""

from otel_lens.lang import Translator
from otel_lens.report.outline import Outline
from otel_lens.report.view import View

#: Spans would have added little to a shorter run that raised no alarm.
_SHORTEST_S = 1


def _advice(outline: Outline, _: Translator) -> str | None:
    runs = outline.runs.values()
    found = {run.correlation for run in runs}
    if "correlated" in found or not found - {""}:
        return None
    if reasons := tuple(sorted(reason for probe, reason in outline.drops if probe == "context")):
        return _(
            "No span was correlated, as a process's trace context could not be read ({reasons}). "
            "While it runs, `otel-lens check --pid N` gives the step.",
            reasons=reasons,
        )
    if not outline.has_alarms and all(run.wall_s < _SHORTEST_S for run in runs):
        return None
    if "no_spans" in found:
        return _(
            "No span was correlated: a process published its trace context, but nothing was seen inside a "
            "sampled span. Check that it starts spans, and its `OTEL_TRACES_SAMPLER`."
        )
    return _(
        "No span was correlated, as no process published any. If the program makes OpenTelemetry spans, "
        "`otel-lens check --pid N` gives the step while it runs."
    )


VIEW = View(advice=_advice)
