"""Picks the records of a span log that are worth parsing."""

from collections.abc import Container, Iterator

from otel_lens.timeline.span_log import struct_of
from otel_lens.timeline.span_log_layout import CURRENT, END, KIND_MASK, KIND_SHIFT, RECORD_FIELDS, START

_SIEVE_FIELDS = struct_of(RECORD_FIELDS, "tag span_id parent_id start_unix end_unix")


class Sieve:
    """Passes over the spans that are too short for a budget and are part of none, which are nearly all.

    If more end than can be sent, all but the slowest are too short.
    """

    def __init__(self, shortest_ns: int) -> None:
        self._shortest_ns = shortest_ns
        self._busy_threads: set[int] = set()
        self.saw_spans = False
        #: In the last call, the spans over the threshold that it passed over.
        self.refused = 0

    def __call__(self, known: Container[bytes], most: int, records: memoryview) -> Iterator[int]:
        rows = list(_SIEVE_FIELDS.iter_unpack(records))
        self.saw_spans |= bool(rows)
        shortest, busy, kept = self._shortest_ns, self._busy_threads, set()
        ends = [row for row in rows if row[4]]
        long = [end - start for _, _, _, start, end in ends if start and end - start > shortest]
        if len(long) > most:
            shortest = sorted(long)[-most - 1] - 1
        self.refused = 0
        short = {span for _, span, _, start, end in ends if end - start <= shortest}
        for number, (tag, span, parent, start, end) in enumerate(rows):
            kind = tag >> KIND_SHIFT & KIND_MASK
            if kind == CURRENT:  # so the tag is the same for all of one thread's
                if span in kept or span in known:
                    busy.add(tag)
                    yield number
                elif tag in busy:
                    busy.remove(tag)
                    yield number
            elif kind == START:
                if span not in short or parent in kept or parent in known:
                    kept.add(span)
                    yield number
            elif kind != END or span not in short or span in kept or span in known:
                yield number
            elif start and end - start > self._shortest_ns:
                self.refused += 1
