"""One process's open spans: how long each was current, from its log, and what it waited for, from the kernel.

Each instant of a span belongs to its children if any of them is running, else to its own threads, else to
`await`. Where several threads run at once, they share the instant.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from otel_lens.model import SpanRef
from otel_lens.sensor.clock import boot_ns
from otel_lens.timeline.span_log import LogRecord, SpanCurrent, SpanEnded, SpanStarted
from otel_lens.timeline.waits import AWAIT, CPU, OTHER, Causes, Waited, Waits, merge, scaled

#: In all processes together.
MOST_OPEN = 16_384
#: Of open spans whose ancestors end, in one tick.
MOST_COPIES = 4096
DEEPEST = 128

_LOCK = ("lock", "")
#: If a span's own times differ from the log's by more than this, the clock was set while it ran.
_SMALLEST_STEP_NS = 250_000_000

#: By span id, the waits that the kernel has not summed yet.
Unfinished = Mapping[bytes, Sequence[Waits]]


class Budget(NamedTuple):
    span: SpanRef
    start_ns: int
    end_ns: int
    causes: Causes
    partial: bool
    outermost: bool = True
    #: It was given its times after its work was done, and was never current.
    after_the_fact: bool = False
    #: From its start to its end by the log's clock, whatever times the application gave it.
    observed_ns: int = 0


class _TrackedSpan:
    #: How many threads it is current on, and how many children are running, at the instant `updated`.
    threads = running = updated = 0
    #: Time with a child running; else with a thread of its own; and its own threads' time, summed.
    below_ns = alone_ns = threads_ns = 0
    ended: SpanEnded | None = None
    #: Its duration, if it has ended and is to get a budget.
    wanted_ns = 0
    #: An ancestor has ended, and has a copy that shares its waits.
    copied = False
    #: It has lost descendants, for lack of room to copy them.
    pruned = False

    def __init__(self, span_id: bytes, started: SpanStarted | None, parent: "_TrackedSpan | None") -> None:
        self.id, self.started, self.parent = span_id, started, parent
        self.depth: int = parent.depth + 1 if parent else 0
        #: The open ones. Once it has ended, copies of them as they were then.
        self.children: set[_TrackedSpan] = set()
        self.waited = Waited()
        #: The budgets of the children that have ended, without their `await`.
        self.inherited: Causes = defaultdict(int)

    def change(self, now: int, threads: int, running: int) -> None:
        span: _TrackedSpan | None = self
        while span:
            elapsed, span.updated = now - span.updated if now > span.updated else 0, now
            was_active = span.threads or span.running
            span.threads_ns += elapsed * span.threads
            if span.running:
                span.below_ns += elapsed
            elif span.threads:
                span.alone_ns += elapsed
            span.threads += threads
            span.running += running
            threads, running = 0, bool(span.threads or span.running) - bool(was_active)
            span = span.parent if running else None

    def descendants(self, most: int) -> int:
        """How many are open. It stops counting once past `most`."""
        count, unvisited = 0, [self]
        while unvisited and (count := count + len(unvisited[-1].children)) <= most:
            unvisited += unvisited.pop().children
        return count

    def prune(self) -> None:
        for child in self.children:
            child.parent = None
        self.children = set()
        span: _TrackedSpan | None = self
        while span:
            span.pruned, span = True, span.parent

    def frozen(self, now: int) -> "_TrackedSpan":
        self.change(now, 0, 0)
        self.copied = True
        frozen = copy.copy(self)
        frozen.children = {child.frozen(now) for child in self.children}
        return frozen

    def causes(self, end: int, unfinished: Unfinished) -> Causes:
        """Of the time in which it or a descendant was current."""
        own = self.waited.before(end, unfinished.get(self.id, ()))
        own[CPU] = max(self.threads_ns - sum(own.values()), 0)
        # A thread that is blocked on a lock while another works for the span is waiting for that work.
        if _LOCK in own:
            own[_LOCK] -= min(own[_LOCK], self.threads_ns - self.alone_ns)
        causes = scaled(own, self.alone_ns)
        if self.below_ns:
            below = self.inherited.copy()
            for child in self.children:
                merge(below, child.causes(end, unfinished))
            merge(causes, scaled(below, self.below_ns))
        return causes


class Ledger:
    def __init__(self, shortest_ns: int, watched_since: int) -> None:
        self._shortest_ns = shortest_ns
        #: Spans that ended before this instant get no budget.
        self.watched_since = watched_since
        #: Waits before this instant may be missing.
        self.whole_since = watched_since
        #: Those that are open, or have ended and are not settled.
        self.spans: dict[bytes, _TrackedSpan] = {}
        self._current: dict[int, _TrackedSpan] = {}
        self._ended: deque[_TrackedSpan] = deque()
        #: How many more spans it may copy.
        self.copies_left = MOST_COPIES

    @property
    def unsettled(self) -> bool:
        return bool(self._ended)

    @property
    def open_spans(self) -> int:
        return len(self.spans) - sum(span.id in self.spans for span in self._ended)

    def read(self, records: Iterable[LogRecord]) -> None:
        for record in records:
            if isinstance(record, SpanCurrent):
                self._switch(*record)
            elif isinstance(record, SpanStarted):
                self._start(record)
            else:
                self._end(record)

    def forget(self) -> None:
        """After a gap in the log. Spans that are open get a partial budget."""
        self.spans = {span.id: span for span in self._ended}
        self._current.clear()

    def due(self, cut: int) -> list[_TrackedSpan]:
        """The spans that ended by `cut`. A time in the future is false, and must not hold up the rest."""
        now = boot_ns()
        return list(takewhile(lambda span: span.ended and not cut < span.ended.time <= now, self._ended))

    def discard_unwanted(self, due: list[_TrackedSpan]) -> None:
        """Those that get no budget and are part of none."""
        gone: set[_TrackedSpan] = set()
        for span in reversed(due):
            if not (span.wanted_ns or span.copied) and (not span.parent or span.parent in gone):
                gone.add(span)
                self.spans.pop(span.id, None)
        self._ended = deque(span for span in self._ended if span not in gone)

    def settle(self, cut: int, unfinished: Unfinished) -> Iterator[Budget]:
        """Budgets of the spans that ended by `cut`, up to which the kernel's sums have been added."""
        for span in self.due(cut):
            self._ended.popleft()
            self.spans.pop(span.id, None)
            started, ended, duration = span.started, span.ended, span.wanted_ns
            assert ended
            causes = span.causes(ended.time, unfinished)
            if partial := not started or started.time < self.whole_since or span.pruned:
                causes[OTHER] += causes.pop(CPU, 0)
            if span.parent:
                merge(span.parent.inherited, causes)
            if duration:
                late = bool(started and started.explicit_time and not any(causes.values()))
                rest = AWAIT if started and not span.pruned else OTHER
                causes[rest] += max(duration - sum(causes.values()), 0)
                ref, times = SpanRef(ended.trace_id, span.id), (ended.start_unix, ended.end_unix)
                observed = max(ended.time - started.time, 0) if started else 0
                yield Budget(ref, *times, scaled(causes, duration), partial, not span.parent, late, observed)

    def _switch(self, now: int, tid: int, span_id: bytes | None) -> None:
        old, new = self._current.pop(tid, None), self.spans.get(span_id or b"")
        if new and not new.ended:
            self._current[tid] = new
            new.change(now, 1, 0)
        if old and not old.ended:
            old.change(now, -1, 0)

    def _start(self, started: SpanStarted) -> None:
        if started.span_id in self.spans:
            return
        parent = self.spans.get(started.parent_id or b"")
        if parent and (parent.ended or parent.depth >= DEEPEST):
            parent = None
        self.spans[started.span_id] = span = _TrackedSpan(started.span_id, started, parent)
        if parent:
            parent.children.add(span)

    def _end(self, ended: SpanEnded) -> None:
        span = self.spans.get(ended.span_id) or _TrackedSpan(ended.span_id, None, None)
        if span.ended:
            return
        duration = ended.end_unix - ended.start_unix
        if (started := span.started) and not (started.explicit_time or ended.explicit_time):
            elapsed = ended.time - started.time
            if abs(duration - elapsed) > _SMALLEST_STEP_NS and 0 <= elapsed < ended.end_unix:
                duration, ended = elapsed, ended._replace(start_unix=ended.end_unix - elapsed)
        if duration > self._shortest_ns and ended.start_unix and ended.time >= self.watched_since:
            span.wanted_ns = duration
        if span.children:
            self.copies_left -= span.descendants(self.copies_left)
            if self.copies_left < 0:
                span.prune()
        now, parent, outliving = ended.time, span.parent, span.children
        if span.threads or span.running:
            span.change(now, -span.threads, -span.running)
        span.ended = ended
        self._ended.append(span)
        if parent:
            parent.children.remove(span)
        if outliving:
            span.children = {child.frozen(now) for child in outliving}
            for child in outliving:
                child.parent = parent
            if parent:
                parent.children |= outliving
                parent.change(now, 0, sum(bool(child.threads or child.running) for child in outliving))


def make_room(ledgers: Collection[Ledger]) -> int:
    """An application may never end its spans. Those with the most forget theirs; returns how many."""
    before = left = sum(ledger.open_spans for ledger in ledgers)
    while left > MOST_OPEN:
        fullest = max(ledgers, key=lambda ledger: ledger.open_spans)
        left -= fullest.open_spans
        fullest.forget()
    return before - left


def keep_slowest(ledgers: Iterable[Ledger], cut: int, most: int) -> int:
    """Of the spans that ended by `cut`, only so many will get budgets. Returns how many more wanted one."""
    due = {ledger: ledger.due(cut) for ledger in ledgers}
    wanted = [span for spans in due.values() for span in spans if span.wanted_ns]
    refused = sorted(wanted, key=lambda span: -span.wanted_ns)[most:]
    for span in refused:
        span.wanted_ns = 0
    for ledger, spans in due.items():
        ledger.discard_unwanted(spans)
    return len(refused)
