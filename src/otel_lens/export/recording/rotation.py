"""Decides when a recording rotates, and begins each new part with what it needs to be read alone."""

from collections.abc import Iterable, Iterator
from itertools import chain

from otel_lens.export import otlp_json
from otel_lens.export.encoding import EncodedRequest, Packer
from otel_lens.export.outbox import Outbox
from otel_lens.export.recording.writer import PartHeader
from otel_lens.model import Attributes, Interval
from otel_lens.model.records import Point
from otel_lens.semconv.common import INCIDENT_ID, INCIDENT_STATE

VerdictSpan = tuple[Interval, Attributes]


class Rotation:
    """Rotates a recording after each `size` bytes. With a `size` of 0 it never does."""

    def __init__(self, outbox: Outbox, size: int) -> None:
        self._outbox, self._size = outbox, size
        self._due_at = size
        self._incidents: dict[object, VerdictSpan] = {}

    @property
    def due(self) -> bool:
        return 0 < self._due_at <= self._outbox.accepted_bytes

    def track_incidents(self, verdicts: Iterable[VerdictSpan]) -> None:
        """Keeps the latest verdict of each open incident, to repeat it in the next part."""
        for span, event in verdicts:
            if event.get(INCIDENT_STATE) == "closed":
                self._incidents.pop(event[INCIDENT_ID], None)
            elif INCIDENT_ID in event:
                self._incidents[event[INCIDENT_ID]] = span, event

    def begin_part(self, agent: Attributes, packer: Packer, running: list[Point], now_ns: int) -> None:
        """Queues the start of a new part.

        That is a header, the running totals that closed the part before, for a reader to subtract, and the
        incidents that are still open.
        """
        began_at = self._outbox.accepted_bytes
        first = EncodedRequest("traces", PartHeader(otlp_json.first_line(agent, baseline_ns=now_ns)), 0)
        repeated: Iterator[EncodedRequest] = chain(
            packer.points(running), packer.spans(self._incidents.values())
        )
        for request in first, *repeated:
            self._outbox.put(request._replace(high_priority=True))
        # However much is repeated, at least half of the part will be new data.
        self._due_at = began_at + max(self._size, 2 * (self._outbox.accepted_bytes - began_at))
