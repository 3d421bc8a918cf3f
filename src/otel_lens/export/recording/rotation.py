"""Decides when a recording rotates, and begins and ends each part with what it needs to be read alone."""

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
        self._agent: Attributes = {}
        #: When the current part began, and how many lines had been queued up to its first, or 0 before that.
        self._start_ns = self._first_line = 0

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

    def begin(self, agent: Attributes, now_ns: int) -> None:
        """Queues the recording's first line."""
        self._agent = agent
        self._put_first_line(otlp_json.first_line(agent, now_ns), now_ns)

    def end(self, *, continued: bool = False) -> None:
        """Queues the current part's last line. It counts every line that was queued, written or not."""
        if self._first_line:
            lines = self._outbox.accepted - self._first_line
            last = otlp_json.last_line(self._agent, self._start_ns, lines, continued)
            self._outbox.put(EncodedRequest("traces", last, 0, high_priority=True))

    def begin_part(self, packer: Packer, running: list[Point], now_ns: int) -> None:
        """Ends the current part, and queues the start of a new one.

        That is a header, the running totals that closed the part before, for a reader to subtract, and the
        incidents that are still open.
        """
        self.end(continued=True)
        began_at = self._outbox.accepted_bytes
        self._put_first_line(
            PartHeader(otlp_json.first_line(self._agent, now_ns, baseline_ns=now_ns)), now_ns
        )
        repeated: Iterator[EncodedRequest] = chain(
            packer.points(running), packer.spans(self._incidents.values())
        )
        for request in repeated:
            self._outbox.put(request._replace(high_priority=True))
        # However much is repeated, at least half of the part will be new data.
        self._due_at = began_at + max(self._size, 2 * (self._outbox.accepted_bytes - began_at))

    def _put_first_line(self, line: bytes, start_ns: int) -> None:
        self._outbox.put(EncodedRequest("traces", line, 0, high_priority=True))
        self._start_ns, self._first_line = start_ns, self._outbox.accepted
