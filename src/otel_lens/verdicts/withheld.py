"""Keeps `run` from reporting an alarm that turns out to be a process retrying until its server is up."""

from collections.abc import Iterable
from typing import NamedTuple

from otel_lens.model import Verdict
from otel_lens.verdicts.incidents import Incident
from otel_lens.verdicts.rule import PATIENCE_NS


class _Held(NamedTuple):
    incident: Incident
    since_ns: int
    verdicts: list[Verdict]


class Withheld:
    """The verdicts of the incidents that may still be excused. Those of an excused one are never told."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}

    def takes(self, incident: Incident, verdict: Verdict, now_ns: int) -> bool:
        """Keeps a verdict if it must wait, and returns whether it did."""
        if verdict.incident_state == "opened" and incident.awaited:
            self._held[incident.id] = _Held(incident, now_ns, [])
        if held := self._held.get(incident.id):
            held.verdicts.append(verdict)
        return bool(held)

    def due(self, now_ns: int) -> list[Verdict]:
        """Returns the verdicts that no excuse can come for any more."""
        held = self._held.values()
        return self._release(h for h in held if not h.incident.awaited or now_ns - h.since_ns >= PATIENCE_NS)

    def rest(self) -> list[Verdict]:
        """Returns all that are left, at the exit."""
        return self._release(self._held.values())

    def _release(self, chosen: Iterable[_Held]) -> list[Verdict]:
        released = [self._held.pop(held.incident.id) for held in list(chosen)]
        return [verdict for held in released if not held.incident.excused for verdict in held.verdicts]
