"""A judgement: one sentence, its evidence and the next step."""

from dataclasses import dataclass, field
from typing import Literal

from otel_lens.model.observations import Attributes
from otel_lens.model.owner import Owner, SpanRef, Workload

Level = Literal["ok", "caution", "warning"]
IncidentState = Literal["opened", "raised", "closed"]

SEVERITY: dict[Level, int] = {"ok": 0, "caution": 1, "warning": 2}


@dataclass(slots=True)
class Verdict:
    kind: str
    level: Level
    #: Who is affected. Its workload is the verdict's resource.
    owner: Owner
    time_ns: int
    summary: str
    next_step: str
    #: With `kind`, `culprit` and `evidence`, all that is needed to word the verdict again.
    case: str
    culprit: tuple[str, ...]
    #: Keys are bare (`p99`); durations are seconds and sizes bytes.
    evidence: Attributes
    caused_by: str | None = None
    lossy: bool = False
    incident_id: str | None = None
    incident_state: IncidentState | None = None
    #: The span that it judges.
    parent: SpanRef | None = None
    examples: tuple[SpanRef, ...] = ()
    #: Whose events it rests on, unless it judges its owner alone. It is not exported.
    workloads: frozenset[Workload] = field(default=frozenset(), compare=False)
