"""The arithmetic that rules share: sums, tails, failures, culprits, and judging workloads apart."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from otel_lens.model import Level, Tally, Totals, Value
from otel_lens.semconv.common import BOUNDS_NS, ERROR_TYPE
from otel_lens.verdicts.rule import Finding, Limits

PERCENTILE_SAMPLES = 100
_MEDIAN_SAMPLES = 5

Key = TypeVar("Key", bound=Hashable)
Weight = Callable[[Tally], int]


def events(tally: Tally) -> int:
    return tally.totals.count


def count(tallies: Iterable[Tally]) -> int:
    return sum(tally.totals.count for tally in tallies)


def busy(tally: Tally) -> int:
    return tally.totals.busy_ns


def busy_ns(tallies: Iterable[Tally]) -> int:
    return sum(tally.totals.busy_ns for tally in tallies)


def total(tallies: Sequence[Tally]) -> Totals:
    parts = [Totals(), *(tally.totals for tally in tallies)]
    return Totals(
        count=sum(part.count for part in parts),
        size=sum(part.size for part in parts),
        busy_ns=sum(part.busy_ns for part in parts),
        queue_ns=sum(part.queue_ns for part in parts),
        longest_ns=max(part.longest_ns for part in parts),
        buckets=list(map(sum, zip(*(part.buckets for part in parts), strict=True))),
    )


def grouped(tallies: Iterable[Tally], key: Callable[[Tally], Key]) -> dict[Key, list[Tally]]:
    groups = defaultdict(list)
    for tally in tallies:
        groups[key(tally)].append(tally)
    return groups


def heaviest(tallies: Iterable[Tally], key: Callable[[Tally], Key]) -> list[Tally]:
    """The group with the most events."""
    return max(grouped(tallies, key).values(), key=count)


def any_slow(tallies: Iterable[Tally], limit_ns: float) -> bool:
    """A cheap look, queueing included, that spares a healthy host the sums of its histograms."""
    return any(t.totals.longest_ns + t.totals.queue_ns / t.totals.count >= limit_ns for t in tallies)


def slower_than(tallies: Iterable[Tally], limit_ns: float) -> list[Tally]:
    """The tallies cut down to their events in the buckets that reach past the limit."""
    first = bisect_right(BOUNDS_NS, limit_ns)
    cut = []
    for tally in tallies:
        if slow := sum(buckets := tally.totals.buckets[first:]):
            totals = Totals(slow, longest_ns=tally.totals.longest_ns, buckets=[0] * first + buckets)
            cut.append(Tally(tally.event, tally.owner, tally.attributes, totals))
    return cut


class Tail(NamedTuple):
    """How long the slowest events took."""

    ns: float
    percentile: int

    @property
    def evidence(self) -> dict[str, float]:
        return {f"p{self.percentile}": self.ns / 1e9, "latency": self.ns / 1e9, "slowest": self.share}

    @property
    def share(self) -> float:
        return (100 - self.percentile) / 100


def tail(totals: Totals, limits: Limits) -> Tail | None:
    """The p99, given enough samples.

    Events that are very slow, one after another, can never be that many in a window. So fewer are judged
    by their median, and only once it is past the limit for a warning.
    """
    if totals.count >= PERCENTILE_SAMPLES:
        return Tail(totals.percentile(99), 99)
    if totals.count >= _MEDIAN_SAMPLES and (median := totals.percentile(50)) >= limits.warning:
        return Tail(median, 50)
    return None


class Slowness(NamedTuple):
    level: Level
    #: The events past the limit for a caution, which are the ones to blame.
    tallies: list[Tally]
    evidence: dict[str, float]


def slowness(tallies: list[Tally], limits: Limits) -> Slowness | None:
    """None unless their tail is past a limit."""
    slowest = tail(total(tallies), limits)
    if not slowest or not (level := limits.level(slowest.ns)):
        return None
    return Slowness(level, slower_than(tallies, limits.caution) or tallies, slowest.evidence)


class Failures(NamedTuple):
    level: Level
    #: The commonest error, and the tallies that have it.
    error: str
    commonest: list[Tally]
    evidence: dict[str, Value]


def failures(failed: list[Tally], limits: Limits) -> Failures | None:
    """None unless their number is past a limit. Each has an `error.type`."""
    if not (level := limits.level(number := count(failed))):
        return None
    commonest = heaviest(failed, lambda tally: tally.attributes[ERROR_TYPE])
    error = str(commonest[0].attributes[ERROR_TYPE])
    share = count(commonest) / number
    return Failures(level, error, commonest, {"failures": number, "error": error, "error_share": share})


class Culprits(NamedTuple):
    names: tuple[str, ...] = ()
    share: float = 0.0


def culprits(
    tallies: Sequence[Tally], *groupings: Callable[[Tally], str], weight: Weight = events, whole: int = 0
) -> Culprits:
    """The at most five contributors with 10% or more each, if together they reach 50%.

    `groupings` name a tally's contributor, from the finest to the coarsest, and are tried in turn.
    `whole` is the weight to take shares of, where the tallies are only a part of it.
    """
    whole = max(whole, sum(map(weight, tallies)), 1)
    singles = Culprits()
    for grouping in groupings:
        weights: Counter[str] = Counter()
        for tally in tallies:
            weights[grouping(tally)] += weight(tally)
        top = {name: part for name, part in weights.most_common(5) if 10 * part >= whole}
        if 2 * sum(top.values()) >= whole:
            found = Culprits(tuple(top), sum(top.values()) / whole)
            if max(top.values()) > 1:
                return found
            # One event each is how any wide spread begins: see first if something coarser stands out.
            singles = singles if singles.names else found
    return singles


def by_process(tally: Tally) -> str:
    return tally.owner.label


def by_workload(tally: Tally) -> str:
    return tally.owner.workload.name


def each_workload(tallies: list[Tally], judge: Callable[[list[Tally]], Finding | None]) -> list[Finding]:
    """Judges each workload alone, so that a busy and healthy one cannot hide another's fault.

    If none has a fault of its own, they are judged together: that counts if they share a culprit.
    """
    workloads = grouped(tallies, lambda tally: tally.owner.workload.instance_id)
    found = [finding for own in workloads.values() if (finding := judge(own))]
    if not found and len(workloads) > 1 and (shared := judge(tallies)) and shared.culprit:
        return [shared]
    return found
