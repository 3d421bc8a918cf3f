"""The arithmetic that rules share: sums, percentiles, failures, culprits, and judging each workload."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from otel_lens.model import Level, Tally, Totals, Workload
from otel_lens.model.culprits import EvidenceValue, Name, ProcessName, Term, WorkloadName
from otel_lens.semconv.common import BOUNDS_NS, ERROR_TYPE
from otel_lens.verdicts.rule import Finding, Limits
from otel_lens.verdicts.window import Window

#: The fewest events from which a p99, and a median, are taken.
PERCENTILE_SAMPLES = 100
_MEDIAN_SAMPLES = 5
#: Slow events count, however few, once they take this share of the window.
_COSTLY_SHARE = 0.2
#: For a lone slow event, a shorter run is judged as if it were this long: one hiccup is a fifth of little.
_SHORTEST_S = 3

_FIELDS = attrgetter("count", "size", "busy_ns", "queue_ns", "longest_ns", "buckets")

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Weight = Callable[[Tally], int]


def events(tally: Tally) -> int:
    """Returns a tally's number of events, as a `Weight`."""
    return tally.totals.count


def count(tallies: Iterable[Tally]) -> int:
    return sum(tally.totals.count for tally in tallies)


def busy(tally: Tally) -> int:
    """Returns a tally's busy time, as a `Weight`."""
    return tally.totals.busy_ns


def busy_ns(tallies: Iterable[Tally]) -> int:
    return sum(tally.totals.busy_ns for tally in tallies)


def total(tallies: Sequence[Tally]) -> Totals:
    """Returns the sum of the tallies' totals, histograms included."""
    parts = map(_FIELDS, [Totals(), *(tally.totals for tally in tallies)])
    *added, longest, buckets = zip(*parts, strict=True)
    number, size, busy_ns, queue_ns = map(sum, added)
    return Totals(number, size, busy_ns, queue_ns, max(longest), list(map(sum, zip(*buckets, strict=True))))


def workloads_of(tallies: Iterable[Tally]) -> frozenset[Workload]:
    return frozenset(tally.owner.workload for tally in tallies)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def heaviest(tallies: Iterable[Tally], key: Callable[[Tally], Key]) -> list[Tally]:
    """Groups the tallies by a key, and returns the group with the most events."""
    return max(grouped(tallies, key).values(), key=count)


def any_slow(tallies: Iterable[Tally], limit_ns: float) -> bool:
    """Returns whether any event, with its mean time in a queue, reaches the limit.

    Rules call this first, because it is cheap and spares a healthy host the summing of histograms.
    """
    return any(t.totals.longest_ns + t.totals.queue_ns / t.totals.count >= limit_ns for t in tallies)


def any_slow_in(window: Window, event: str, limit_ns: float) -> bool:
    """Returns `any_slow` for all of an event's tallies, and looks at each only once in its life."""
    return any(window.digests(_has_slow, event, limit_ns))


def _has_slow(tick: Window, event: str, limit_ns: float) -> bool:
    return any_slow(tick.tallies(event), limit_ns)


def any_with(window: Window, event: str, attribute: str) -> bool:
    """Returns whether any of an event's tallies has an attribute, and looks at each only once in its life."""
    return any(window.digests(_has_attribute, event, attribute))


def _has_attribute(tick: Window, event: str, attribute: str) -> bool:
    return any(attribute in tally.attributes for tally in tick.tallies(event))


def slower_than(tallies: Iterable[Tally], limit_ns: float) -> list[Tally]:
    """Returns copies of the tallies with only the histogram buckets that reach past the limit."""
    first = bisect_right(BOUNDS_NS, limit_ns)
    cut = []
    for tally in tallies:
        if slow := sum(buckets := tally.totals.buckets[first:]):
            totals = Totals(slow, longest_ns=tally.totals.longest_ns, buckets=[0] * first + buckets)
            cut.append(Tally(tally.event, tally.owner, tally.attributes, totals))
    return cut


class Tail(NamedTuple):
    """How long the slowest events took: a high percentile, or the mean of a few."""

    ns: float
    #: The share of all events that it describes.
    share: float
    #: The number of events, if `ns` is their mean.
    few: int = 0

    @property
    def evidence(self) -> dict[str, float]:
        which = (
            {"slow_events": self.few} if self.few else {f"p{round(100 - 100 * self.share)}": self.ns / 1e9}
        )
        return {**which, "latency": self.ns / 1e9, "slowest": self.share}


def percentile_tail(totals: Totals, limits: Limits) -> Tail | None:
    """Returns the p99, or with fewer events a median that is past the limit for a warning, or None."""
    if totals.count >= PERCENTILE_SAMPLES:
        return Tail(totals.percentile(99), 0.01)
    if totals.count >= _MEDIAN_SAMPLES and (median := totals.percentile(50)) >= limits.warning:
        return Tail(median, 0.5)
    return None


def tail(tallies: list[Tally], limits: Limits, window: Window, added_ns: float = 0) -> Tail | None:
    """Returns the latency to compare with the limits, or None if there are too few events to tell.

    Slow events, one after another, can never be numerous enough for a percentile. So a few count once they
    take a fifth of the window. `added_ns` is what the caller adds to a duration before it compares.
    """
    usual = percentile_tail(total(tallies), limits)
    for limit_ns in (limits.warning - added_ns, limits.caution - added_ns):
        if usual and usual.ns >= limit_ns:
            break
        if few := _costly_few(tallies, limit_ns, window):
            return few
    return usual


def _costly_few(tallies: list[Tally], limit_ns: float, window: Window) -> Tail | None:
    """Returns the mean of the events that reach the limit, if they are few and take a fifth of the window."""
    slow, few, least_ns = [], 0, _COSTLY_SHARE * window.seconds * 1e9
    for tally in tallies:
        number, ns = _reaching(tally.totals, limit_ns)
        slow.append((tally, number, ns))
        if (few := few + number) >= PERCENTILE_SAMPLES:
            return None
    if few == 1:
        least_ns *= max(_SHORTEST_S / window.whole_s, 1)
    taken = {id(t): ns + number * t.totals.queue_ns / t.totals.count for t, number, ns in slow if number}
    if not few or sum(taken.values()) < least_ns:
        return None
    # Events side by side take their time once: no more than the tick that they end in, and the longest.
    elapsed_ns = 0.0
    for tick in window.ticks():
        if own := [tally for tally in tick.tallies(tallies[0].event) if id(tally) in taken]:
            room_ns = tick.duration_s * 1e9 + max(tally.totals.longest_ns for tally in own)
            elapsed_ns += min(sum(taken[id(tally)] for tally in own), room_ns)
    if elapsed_ns < least_ns:
        return None
    return Tail(sum(ns for _, _, ns in slow) / few, few / count(tallies), few)


def _reaching(totals: Totals, limit_ns: float) -> tuple[int, float]:
    """Returns the number of events that reach the limit, and their time, estimated from the histogram.

    Every event is put equally far into its bucket, such that they add up to the exact busy time.
    """
    if (longest := totals.longest_ns) < limit_ns:
        return 0, 0
    edges = zip(totals.buckets, (0, *BOUNDS_NS), (*BOUNDS_NS, longest), strict=True)
    buckets = [(number, low, max(min(high, longest) - low, 0)) for number, low, high in edges if number]
    spare_ns = totals.busy_ns - sum(number * low for number, low, _ in buckets)
    depth = min(max(spare_ns / max(sum(number * width for number, _, width in buckets), 1), 0), 1)
    slow = [(number, ns) for number, low, width in buckets if (ns := low + depth * width) >= limit_ns]
    return sum(number for number, _ in slow), sum(number * ns for number, ns in slow)


class Slowness(NamedTuple):
    """The result of `slowness`."""

    level: Level
    #: The events slower than the limit for a caution. Culprits are sought among these.
    tallies: list[Tally]
    evidence: dict[str, float]


def slowness(tallies: list[Tally], limits: Limits, window: Window) -> Slowness | None:
    """Compares the events' tail latency with the limits. Returns None if it is under both."""
    slowest = tail(tallies, limits, window)
    if not slowest or not (level := limits.level(slowest.ns)):
        return None
    return Slowness(level, slower_than(tallies, limits.caution) or tallies, slowest.evidence)


class Failures(NamedTuple):
    """The result of `failures`."""

    level: Level
    #: The commonest error, and the tallies that have it.
    error: str
    commonest: list[Tally]
    evidence: dict[str, EvidenceValue]


def failures(failed: list[Tally], limits: Limits) -> Failures | None:
    """Compares the number of failed events, which all have `error.type`, with the limits. Returns None if it
    is under both.
    """
    if not (level := limits.level(number := count(failed))):
        return None
    commonest = heaviest(failed, lambda tally: tally.attributes[ERROR_TYPE])
    error = str(commonest[0].attributes[ERROR_TYPE])
    share = count(commonest) / number
    return Failures(level, error, commonest, {"failures": number, "error": Term(error), "error_share": share})


class Grouping(NamedTuple):
    """A way to name who or what is behind a tally, such as its process or its peer."""

    name_class: type[Name]
    text: Callable[[Tally], str]

    def name(self, tallies: Sequence[Tally]) -> Name:
        """Returns the name that these tallies share. It belongs to the workloads that they come from."""
        return self.name_class(self.text(tallies[0]), workloads_of(tallies))


by_process = Grouping(ProcessName, lambda tally: tally.owner.label)
by_workload = Grouping(WorkloadName, lambda tally: tally.owner.workload.name)


class Culprits(NamedTuple):
    """The main contributors, largest first, and their share of the whole."""

    names: tuple[Name, ...] = ()
    share: float = 0.0


def culprits(
    tallies: Sequence[Tally], *groupings: Grouping, weight: Weight = events, whole: int = 0
) -> Culprits:
    """Returns up to five contributors with 10% or more each, or none unless together they reach 50%.

    `groupings` are tried in turn, and go from the finest to the coarsest. `whole` is the weight to take
    shares of, where the tallies are only a part of it.
    """
    whole = max(whole, sum(map(weight, tallies)), 1)
    singles = Culprits()
    for grouping in groupings:
        groups = grouped(tallies, grouping.text)
        weights = Counter({text: sum(map(weight, group)) for text, group in groups.items()})
        top = {text: part for text, part in weights.most_common(5) if 10 * part >= whole}
        if 2 * sum(top.values()) >= whole:
            found = Culprits(tuple(grouping.name(groups[text]) for text in top), sum(top.values()) / whole)
            if max(top.values()) > 1:
                return found
            # Any wide spread begins with one event each, so prefer a coarser group if one stands out.
            singles = singles if singles.names else found
    return singles


def each_workload(tallies: list[Tally], judge: Callable[[list[Tally]], Finding | None]) -> list[Finding]:
    """Calls `judge` on each workload's tallies, and returns the findings.

    Judging them separately keeps a busy and healthy workload from hiding another's fault. If none has a fault
    of its own they are judged together, and that finding counts if it has a culprit.
    """
    workloads = grouped(tallies, lambda tally: tally.owner.workload.instance_id)
    found = [finding for own in workloads.values() if (finding := judge(own))]
    if not found and len(workloads) > 1 and (shared := judge(tallies)) and shared.culprit:
        return [shared]
    return found
