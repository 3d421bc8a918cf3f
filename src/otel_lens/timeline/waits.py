"""The kernel's sums of waits, and the arithmetic that makes parts add up."""

import functools
import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from otel_lens.model.text import decode
from otel_lens.model.timeline import Cause

CPU, RUNQUEUE, AWAIT, OTHER = (("cpu", ""), ("runqueue", ""), ("await", ""), ("other", ""))
NEVER = 2**63
#: Past this many in one span, threads and culprits are no longer told apart.
MOST_CAUSES = 128

#: Nanoseconds. A `Counter` would double the cost of a span.
Causes = defaultdict[Cause, int]


class Waits(NamedTuple):
    """One thread's waits for one cause. The first began at `first`; the other instants are the last one's."""

    tid: int
    cause: Cause
    blocked_ns: int
    queued_ns: int
    first: int
    since: int
    woken: int
    until: int

    def before(self, end: int) -> tuple[int, int]:
        """The time blocked and the time queued, up to an instant. Only the last wait is cut exactly."""
        _, _, blocked, queued, first, since, woken, until = self
        if until <= end:
            return blocked, queued
        blocked, queued = blocked - (woken - since), queued - (until - woken)
        if end < since:
            share = (end - first) / (since - first) if end > first else 0
            return int(blocked * share), int(queued * share)
        return blocked + min(woken, end) - since, queued + max(end - woken, 0)


class Waited(dict[tuple[int, Cause], Waits]):
    """One span's own waits."""

    def add(self, waits: Waits) -> None:
        key = waits[:2]
        if len(self) >= MOST_CAUSES and key not in self:
            key = 0, (waits.cause[0], "")
        if old := self.get(key):
            blocked, queued = old.blocked_ns + waits.blocked_ns, old.queued_ns + waits.queued_ns
            last = old if old.until > waits.until else waits
            waits = Waits(*key, blocked, queued, min(old.first, waits.first), *last[5:])
        self[key] = waits

    def before(self, end: int, unfinished: Iterable[Waits] = ()) -> Causes:
        """`unfinished` was read after the sums, so a wait that has just finished may be in both."""
        causes: Causes = defaultdict(int)
        new = [one for one in unfinished if not (old := self.get(one[:2])) or old.since < one.since]
        for waits in (*self.values(), *new):
            blocked, queued = waits.before(end)
            causes[waits.cause] += blocked
            causes[RUNQUEUE] += queued
        return causes


def merge(into: Causes, causes: Causes) -> None:
    for cause, ns in causes.items():
        into[cause if len(into) < MOST_CAUSES or cause in into else (cause[0], "")] += ns


def scaled(causes: Causes, total: int) -> Causes:
    """In the same proportions, and adding up to exactly `total`."""
    had = sum(causes.values())
    if had == total:
        return causes
    if not had:
        return defaultdict(int, {OTHER: total})
    result = defaultdict(int, {cause: ns * total // had for cause, ns in causes.items()})
    result[max(causes, key=causes.__getitem__)] += total - sum(result.values())
    return result


class WaitDecoder:
    def __init__(self, parts: Any) -> None:
        self._parts = {part.value: part.name.removeprefix("PART_").lower() for part in parts}

    def summed(self, key: Any, sums: Any) -> Waits:
        last = sums.last
        instants = sums.first, last.since, last.woken, last.until
        return Waits(key.tid, self._cause(key), sums.blocked_ns, sums.queued_ns, *instants)

    def latest(self, thread: Any) -> Waits:
        key, wait = thread.key, thread.wait
        since, woken, until = wait.since, wait.woken or NEVER, wait.until or NEVER
        return Waits(key.tid, self._cause(key), woken - since, until - woken, since, since, woken, until)

    def _cause(self, key: Any) -> Cause:
        return self._parts[key.part], _culprit(bytes(key.culprit), key.port)


@functools.lru_cache(maxsize=1024)
def _culprit(raw: bytes, port: int) -> str:
    if not port:
        return decode(raw)
    address = ipaddress.IPv6Address(raw)
    return f"{address.ipv4_mapped}:{port}" if address.ipv4_mapped else f"[{address}]:{port}"
