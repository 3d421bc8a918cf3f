"""The `run <command>` span, which becomes the parent of every span that has no other."""

from otel_lens.model import Batch, Interval, Owner, SpanRef, Verdict
from otel_lens.semconv.common import ERROR_TYPE, EXIT_CODE

_MAX_AGE_NS = 600 * 10**9
_MAX_SPANS = 10_000
_MAX_LINKS = 128


class RunTrace:
    """Keeps the root span of a launched command.

    Backends cannot show a huge trace, so a long run is cut into several, each linked to the one before.
    """

    def __init__(self, name: str, owner: Owner, start_ns: int) -> None:
        self._root = Interval(f"run {name}", owner, start_ns, start_ns, {}, owner.traceparent)
        self._spans = 0
        self._age_ns = 0

    def adopt(self, batch: Batch) -> None:
        """Puts the batch's parentless spans under the root, and links the root to spans that begin a trace.

        If the current trace is full or old enough, its root is added to the batch and a new trace begins.
        """
        for interval in list(batch.intervals):
            if interval.root:
                self._root.links = (*self._root.links, interval.ref)[:_MAX_LINKS]
            elif interval.parent is None:
                if self._spans >= _MAX_SPANS:
                    self._start_next_trace(batch)
                interval.parent = self._child(interval.start_ns, interval.end_ns)
        self._age_ns += batch.duration_ns
        if self._age_ns >= _MAX_AGE_NS:
            self._start_next_trace(batch)

    def adopt_verdicts(self, verdicts: list[Verdict]) -> None:
        """Puts each verdict that has no parent under the root."""
        for verdict in verdicts:
            verdict.parent = verdict.parent or self._child(verdict.time_ns, verdict.time_ns)

    def end(self, batch: Batch, status: int) -> None:
        """Records the command's exit status on the root, and adds the root to the last batch."""
        self._root.attributes = {EXIT_CODE: status, ERROR_TYPE: str(status)} if status else {EXIT_CODE: 0}
        self._send(batch)

    def _child(self, start_ns: int, end_ns: int) -> SpanRef:
        """Counts one more child, stretches the root to cover it, and returns the root's reference."""
        self._spans += 1
        self._root.start_ns = min(self._root.start_ns, start_ns)
        self._root.end_ns = max(self._root.end_ns, end_ns)
        return self._root.ref

    def _send(self, batch: Batch) -> None:
        self._root.end_ns = max(self._root.end_ns, batch.end_ns)
        batch.intervals.append(self._root)

    def _start_next_trace(self, batch: Batch) -> None:
        self._send(batch)
        last = self._root
        self._root = Interval(last.name, last.owner, batch.end_ns, batch.end_ns, {}, links=(last.ref,))
        self._spans = self._age_ns = 0
