"""What rules see: the last ten seconds, or a command's whole life."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

from otel_lens.model import Batch, Interval, Level, Owner, Tally, Totals, Verdict, Workload
from otel_lens.semconv.common import OVERFLOW
from otel_lens.verdicts import examples

#: Ten seconds, and half a tick so that a late tick does not cost a whole batch.
WINDOW_NS = 10_500_000_000
#: A life tells processes apart up to this many sums, and workloads up to twice as many.
LIFE_SUMS = 2048

Fact = TypeVar("Fact")


@dataclass(slots=True)
class Part:
    """A stretch of time, sorted for the rules."""

    duration_ns: int = 0
    #: Tallies by their event, and facts by their type.
    seen: defaultdict[str | type, list[Any]] = field(default_factory=lambda: defaultdict(list))
    #: The probes that lost events, and the events whose tables were full.
    lossy: set[str | type] = field(default_factory=set)
    examples: dict[Hashable, Interval] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Batch) -> "Part":
        part = cls(batch.duration_ns, lossy={drop.probe for drop in batch.drops if drop.lossy and drop.count})
        for tally in batch.tallies:
            if OVERFLOW in tally.attributes:
                part.lossy.add(tally.event)
            elif tally.totals.count:
                part.seen[tally.event].append(tally)
        for fact in batch.facts:
            part.seen[type(fact)].append(fact)
        examples.keep(part.examples, batch.intervals)
        return part


class Alarm(NamedTuple):
    kind: str
    level: Level
    workload: Workload
    told: Verdict | None = None


class Window:
    def __init__(self, parts: Sequence[Part], alarms: Sequence[Alarm] = (), whole_s: float = 0) -> None:
        self._parts = parts
        #: The open incidents, for a rule that judges `each` batch.
        self.alarms = alarms
        self.duration_s = sum(part.duration_ns for part in parts) / 1e9
        #: Never under a second, so that no rate is extrapolated from a moment.
        self.seconds = max(1.0, self.duration_s)
        #: For a tick, the seconds of the window that it is from.
        self.whole_s = whole_s or self.seconds
        self.sources = {source for part in parts for source in part.seen}
        self._by_workload: dict[str | type, dict[Workload, list[Any]]] = {}

    def tallies(self, event: str) -> list[Tally]:
        """One series may have several, from different batches. Overflow tallies are left out."""
        return [tally for part in self._parts for tally in part.seen.get(event, ())]

    def facts(self, kind: type[Fact]) -> list[Fact]:
        return [fact for part in self._parts for fact in part.seen.get(kind, ())]

    def of(self, workload: Workload, source: str | type) -> list[Any]:
        """One workload's tallies of a event, or facts of a type. To ask for every workload's is linear."""
        if source not in self._by_workload:
            index = self._by_workload[source] = defaultdict(list)
            for part in self._parts:
                for item in part.seen.get(source, ()):
                    index[item.owner.workload].append(item)
        return self._by_workload[source].get(workload, [])

    def ticks(self) -> list["Window"]:
        """Each batch alone, to tell a burst from a steady load. A whole life is one tick."""
        return [Window([part], whole_s=self.seconds) for part in self._parts]

    def only(self, sources: Collection[str | type], wanted: Callable[[Tally], bool]) -> "Window":
        """The same, without the unwanted tallies of those events."""

        def cut(part: Part) -> Part:
            events = (source for source in sources if isinstance(source, str) and source in part.seen)
            kept = {event: list(filter(wanted, part.seen[event])) for event in events}
            return replace(part, seen=part.seen | kept)

        return Window(list(map(cut, self._parts)), self.alarms)

    def intervals(self) -> list[Interval]:
        return [interval for part in self._parts for interval in part.examples.values()]

    def lost_any(self, sources: Iterable[str | type]) -> bool:
        return any(source in part.lossy for source in sources for part in self._parts)


class Recent:
    def __init__(self) -> None:
        self._parts: deque[Part] = deque()
        self._duration_ns = 0

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self._duration_ns += part.duration_ns
        while self._duration_ns > WINDOW_NS and len(self._parts) > 1:
            self._duration_ns -= self._parts.popleft().duration_ns

    def window(self) -> Window:
        return Window(self._parts)


class Life:
    """Everything so far but the `passing`, summed. Facts that differ only in their integers are added up."""

    def __init__(self, passing: Collection[str | type] = ()) -> None:
        self._passing = passing
        self._whole = Part()
        self._tallies: dict[Hashable, Tally] = {}
        self._facts: dict[Hashable, Any] = {}

    def add(self, part: Part) -> None:
        self._whole.duration_ns += part.duration_ns
        self._whole.lossy |= part.lossy
        examples.keep(self._whole.examples, part.examples.values())
        for source, seen in part.seen.items():
            add = self._add_tally if isinstance(source, str) else self._add_fact
            for item in () if source in self._passing else seen:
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
        series = tally.event, frozenset(tally.attributes.items())
        for owner, room in ((tally.owner, LIFE_SUMS), (Owner(tally.owner.workload), 2 * LIFE_SUMS)):
            kept = self._tallies.get((owner, series))
            if not kept and len(self._tallies) < room:
                kept = self._tallies[owner, series] = Tally(tally.event, owner, tally.attributes, Totals())
            if kept:
                kept.totals.add(tally.totals)
                return True
        return False

    def _add_fact(self, fact: Any) -> bool:
        values = {item.name: getattr(fact, item.name) for item in fields(fact)}
        amounts = {name: value for name, value in values.items() if type(value) is int}
        key = replace(fact, **dict.fromkeys(amounts, 0))
        if key not in self._facts and len(self._facts) >= LIFE_SUMS:
            return False
        kept = self._facts.get(key, key)
        self._facts[key] = replace(kept, **{name: getattr(kept, name) + amounts[name] for name in amounts})
        return True
