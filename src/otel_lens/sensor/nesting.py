"""Makes a span the child of the agent's own span that encloses it, as a file write encloses disk requests.

The kernel gives each enclosing operation a number, its mark, and notes that mark on the events inside it (see
`bpf/enclose.h`). This module pairs the two up.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_lens.loader import Kernel
from otel_lens.model import Batch, Interval, Owner, SpanRef
from otel_lens.semconv.common import COUNT
from otel_lens.semconv.nesting import INCOMPLETE
from otel_lens.sensor.clock import boot_ns

#: A span this recent can wait a tick for its parent, and still leave within 2 s of its end.
_RECENT_NS = 900_000_000


class _Marked(NamedTuple):
    """A span that may enclose others (`mark`), or that lies inside one (`inside`), or both."""

    interval: Interval
    tid: int
    mark: int
    inside: int
    #: These two are in boot time.
    start_ns: int
    end_ns: int
    #: Whether every event of its thread becomes a span, and not only the slow ones. That is so in a sampled
    #: trace, and at level `all`.
    always_span: bool


@dataclass
class _Placeholder:
    """The ids reserved for the span of an unfinished operation, so that its children can be sent."""

    #: The real span takes its ids and its parent from this one, which is sent instead if the real one never
    #: comes.
    stand_in: Interval
    #: Whether the operation had stopped running at the last tick, so that its span is due in this one.
    due: bool = False


class Nesting:
    """Gives enclosed spans their parents, tick by tick. A child may be held back for one tick."""

    def __init__(self, kernel: Kernel) -> None:
        self._open = kernel.maps["enclosures"]
        #: An event that takes longer is never folded into a span with others.
        self._foldable_ns = kernel.core.layouts.constant("FOLDABLE_NS")
        self._marked: list[_Marked] = []
        self._waiting: list[_Marked] = []
        #: By the operation's owner, thread and start.
        self._placeholders: dict[tuple[Owner, int, int], _Placeholder] = {}

    def note(self, interval: Interval, key: Any, span: Any, *, always_span: bool) -> None:
        """Remembers a span of this tick, given its key and value in the kernel's `spans` table."""
        origin = key.origin
        self._marked.append(
            _Marked(interval, origin.tid, key.mark, origin.inside, span.start, span.end, always_span)
        )

    def nest(self, batch: Batch, *, last: bool) -> None:
        """Sets the parents of the batch's enclosed spans. Call it after all other parents have been set."""
        if not (self._marked or self._waiting or self._placeholders):
            return
        kept = set(map(id, batch.intervals))
        fresh = [one for one in self._marked if id(one.interval) in kept]
        waited, self._waiting, self._marked = self._waiting, [], []
        batch.intervals += (one.interval for one in waited)

        enclosing: dict[tuple[Owner, int, int], list[_Marked]] = defaultdict(list)
        #: The spans that must stay in their present trace, because their children have been sent in it.
        settled = {id(one.interval) for one in waited if one.mark}
        for one in fresh:
            if one.mark:
                enclosing[one.interval.owner, one.tid, one.mark].append(one)
                if placeholder := self._placeholders.pop((one.interval.owner, one.tid, one.start_ns), None):
                    one.interval.own_trace_id, one.interval.span_id = placeholder.stand_in.ref
                    one.interval.parent = placeholder.stand_in.parent
                    settled.add(id(one.interval))
        now = boot_ns()
        children = [(one, False) for one in waited] + [(one, not last) for one in fresh if one.inside]
        # A span that has children of its own must know its trace before they do.
        for child, may_wait in sorted(children, key=lambda pair: not pair[0].mark):
            candidates = enclosing.get((child.interval.owner, child.tid, child.inside), [])
            if parent := self._parent(child, candidates, now, may_reserve=not last):
                if id(child.interval) not in settled or parent.trace_id == child.interval.ref.trace_id:
                    child.interval.parent = parent
            elif may_wait and now - child.end_ns < _RECENT_NS and self._open.get(child.tid):
                self._waiting.append(child)
        if self._waiting:
            held = {id(one.interval) for one in self._waiting}
            batch.intervals = [interval for interval in batch.intervals if id(interval) not in held]
        self._keep_placeholders(batch, last)

    def _parent(
        self, child: _Marked, candidates: list[_Marked], now: int, may_reserve: bool
    ) -> SpanRef | None:
        """Returns the candidate that overlaps the child most.

        Failing that, if the enclosing operation is still running and has lasted long enough to be sure of a
        span of its own, returns a placeholder for that span.
        """

        def overlap(one: _Marked) -> int:
            return min(one.end_ns, child.end_ns) - max(one.start_ns, child.start_ns)

        best = max(
            candidates, key=lambda one: (overlap(one), one.interval.attributes[COUNT] == 1), default=None
        )
        if best and overlap(best) >= 0:
            return best.interval.ref
        layers = self._open.get(child.tid) if may_reserve else None
        for running in layers.layers if layers else ():
            certain_ns = min(running.slow_ns, self._foldable_ns) if child.always_span else running.slow_ns
            if (
                running.mark == child.inside
                and running.start <= child.end_ns
                and now - running.start > certain_ns
            ):
                return self._placeholder_for(child, running.start)
        return None

    def _placeholder_for(self, child: _Marked, start_ns: int) -> SpanRef:
        inner = child.interval
        key = inner.owner, child.tid, start_ns
        if key not in self._placeholders:
            began_ns = inner.start_ns - child.start_ns + start_ns
            made = Interval(INCOMPLETE, inner.owner, began_ns, began_ns, {}, inner.parent)
            made.own_trace_id = inner.ref.trace_id
            self._placeholders[key] = _Placeholder(made)
        stand_in = self._placeholders[key].stand_in
        stand_in.end_ns = max(stand_in.end_ns, inner.end_ns)
        return stand_in.ref

    def _keep_placeholders(self, batch: Batch, last: bool) -> None:
        """Sends each placeholder whose operation has ended without producing a span."""
        for key, placeholder in list(self._placeholders.items()):
            _, tid, start_ns = key
            if last or placeholder.due:
                batch.intervals.append(self._placeholders.pop(key).stand_in)
            else:
                layers = self._open.get(tid)
                placeholder.due = not (
                    layers and any(one.mark and one.start == start_ns for one in layers.layers)
                )
