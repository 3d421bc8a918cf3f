"""What rules see: the last ten seconds, or a command's whole life."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from otel_lens.model import Batch, Interval, Level, Owner, Tally, Totals, Verdict, Workload
from otel_lens.model.facts import Summable
from otel_lens.semconv.common import OVERFLOW
from otel_lens.verdicts import examples

#: Ten seconds, plus half a tick so that a late tick does not push a whole batch out.
WINDOW_NS = 10_500_000_000
#: A whole life keeps this many sums by process. After that it sums by workload, up to twice as many in all.
LIFE_SUMS = 2048

Fact = TypeVar("Fact")
Digest = TypeVar("Digest")
#: What a rule can read: the tallies of an event, given by its name, or the facts of a class.
Source = str | type


@dataclass(slots=True)
class Period:
    """The observations of one batch, or of a whole life, indexed for the rules."""

    duration_ns: int = 0
    #: Tallies by their event, and facts by their class.
    seen: defaultdict[Source, list[Any]] = field(default_factory=lambda: defaultdict(list))
    #: The probes that lost events, and the sources whose tables were full.
    lossy: set[Source] = field(default_factory=set)
    examples: dict[Hashable, Interval] = field(default_factory=dict)
    #: What `Window.digests` has worked out. A copy of the period starts with none.
    digests: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, batch: Batch) -> "Period":
        lossy: set[Source] = {drop.probe for drop in batch.drops if drop.lossy and drop.count}
        period = cls(batch.duration_ns, lossy=lossy)
        for tally in batch.tallies:
            if OVERFLOW in tally.attributes:
                period.lossy.add(tally.event)
            elif tally.totals.count:
                period.seen[tally.event].append(tally)
        for fact in batch.facts:
            period.seen[type(fact)].append(fact)
        examples.keep(period.examples, batch.intervals)
        return period


class OpenIncident(NamedTuple):
    """An incident that is at the level of a caution or a warning."""

    kind: str
    level: Level
    workload: Workload
    #: Its latest verdict.
    verdict: Verdict | None = None


class Window:
    """A read-only view of consecutive periods, which is all that a rule is given to judge."""

    def __init__(
        self, periods: Sequence[Period], open_incidents: Sequence[OpenIncident] = (), whole_s: float = 0
    ) -> None:
        self._periods = periods
        #: Filled in only for `per_batch` rules.
        self.open_incidents = open_incidents
        self.duration_s = sum(period.duration_ns for period in periods) / 1e9
        #: What to divide by for a rate. It is at least 1, so that no rate is extrapolated from a moment.
        self.seconds = max(1.0, self.duration_s)
        #: The same as `seconds`, except in one of `ticks()`, where it is that of the whole window.
        self.whole_s = whole_s or self.seconds
        self.sources = {source for period in periods for source in period.seen}
        self._by_workload: dict[Source, dict[Workload, list[Any]]] = {}

    def tallies(self, event: str) -> list[Tally]:
        """Returns an event's tallies, without overflow tallies. A series has one for each batch."""
        return [tally for period in self._periods for tally in period.seen.get(event, ())]

    def facts(self, kind: type[Fact]) -> list[Fact]:
        """Returns the facts of a class, oldest first. A whole life has only `Summable` ones."""
        return [fact for period in self._periods for fact in period.seen.get(kind, ())]

    def of(self, workload: Workload, source: Source) -> list[Any]:
        """Returns one workload's tallies or facts. An index keeps a loop over all workloads linear."""
        if source not in self._by_workload:
            index = self._by_workload[source] = defaultdict(list)
            for period in self._periods:
                for item in period.seen.get(source, ()):
                    index[item.owner.workload].append(item)
        return self._by_workload[source].get(workload, [])

    def ticks(self) -> list["Window"]:
        """Returns a window for each batch, to tell a burst from a steady load. A whole life is one tick."""
        return [Window([period], whole_s=self.seconds) for period in self._periods]

    def digests(self, digest: Callable[..., Digest], *arguments: Hashable) -> list[Digest]:
        """Returns `digest(tick, *arguments)` for each of `ticks()`, oldest first.

        A batch stays in the window for ten ticks, and its digest is worked out only in the first. So
        `digest` and `arguments` must be equal from call to call, which a new lambda is not, and nobody may
        change a result.
        """
        key = digest, *arguments
        for period in self._periods:
            if key not in period.digests:
                period.digests[key] = digest(Window([period]), *arguments)
        return [period.digests[key] for period in self._periods]

    def only(self, sources: Collection[Source], wanted: Callable[[Tally], bool]) -> "Window":
        """Returns a copy in which the events among `sources` have only their `wanted` tallies."""

        def filtered(period: Period) -> Period:
            events = (source for source in sources if isinstance(source, str) and source in period.seen)
            kept = {event: list(filter(wanted, period.seen[event])) for event in events}
            return replace(period, seen=period.seen | kept)

        return Window(list(map(filtered, self._periods)), self.open_incidents)

    def intervals(self) -> list[Interval]:
        """Returns the spans that were kept as examples for verdicts to link to."""
        return [interval for period in self._periods for interval in period.examples.values()]

    def lost_any(self, sources: Iterable[Source]) -> bool:
        """Returns whether any of these sources, or probes of these names, lost events."""
        return any(source in period.lossy for source in sources for period in self._periods)


class SlidingWindow:
    """Keeps the batches of the last ten seconds."""

    def __init__(self) -> None:
        self._periods: deque[Period] = deque()
        self._duration_ns = 0

    def add(self, period: Period) -> None:
        self._periods.append(period)
        self._duration_ns += period.duration_ns
        while self._duration_ns > WINDOW_NS and len(self._periods) > 1:
            self._duration_ns -= self._periods.popleft().duration_ns

    def window(self) -> Window:
        return Window(self._periods)


class WholeLife:
    """Sums every tally and `Summable` fact so far, except those of `skipped` sources, in bounded memory."""

    def __init__(self, skipped: Collection[Source] = ()) -> None:
        self._skipped = skipped
        self._whole = Period()
        self._tallies: dict[Hashable, Tally] = {}
        self._facts: dict[Hashable, Summable] = {}

    def add(self, period: Period) -> None:
        self._whole.duration_ns += period.duration_ns
        self._whole.lossy |= period.lossy
        examples.keep(self._whole.examples, period.examples.values())
        for source, seen in period.seen.items():
            if source in self._skipped or not can_be_summed(source):
                continue
            add = self._add_tally if isinstance(source, str) else self._add_fact
            for item in seen:
                if not add(item):
                    self._whole.lossy.add(source)

    def window(self) -> Window:
        whole = replace(self._whole, seen=defaultdict(list))
        for tally in self._tallies.values():
            whole.seen[tally.event].append(tally)
        for fact in self._facts.values():
            whole.seen[type(fact)].append(fact)
        return Window([whole])

    def _add_tally(self, tally: Tally) -> bool:
        """Adds a tally to its process's sum, else to its workload's. Returns False if there is no room."""
        series = tally.event, frozenset(tally.attributes.items())
        for owner, room in ((tally.owner, LIFE_SUMS), (Owner(tally.owner.workload), 2 * LIFE_SUMS)):
            kept = self._tallies.get((owner, series))
            if not kept and len(self._tallies) < room:
                kept = self._tallies[owner, series] = Tally(tally.event, owner, tally.attributes, Totals())
            if kept:
                kept.totals.add(tally.totals)
                return True
        return False

    def _add_fact(self, fact: Summable) -> bool:
        """Adds a fact to the sum with its identity. Returns False if there is no room."""
        key = type(fact), fact.identity
        kept = self._facts.get(key)
        if kept is None and len(self._facts) >= LIFE_SUMS:
            return False
        self._facts[key] = fact if kept is None else fact.summed((kept, fact))
        return True


def can_be_summed(source: Source) -> bool:
    """Returns whether a whole life can hold this source: tallies always, and facts if they are `Summable`."""
    return isinstance(source, str) or issubclass(source, Summable)
