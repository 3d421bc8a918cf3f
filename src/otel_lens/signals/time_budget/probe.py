"""Splits each application span's duration by what its threads were doing. See docs/time-budget.md."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator

from otel_lens import context
from otel_lens.model import Attributes, Batch, Interval, LensError, Owner, Reading, SpanRef, Workload
from otel_lens.model.settings import Setting, boolean, duration
from otel_lens.semconv import timeline
from otel_lens.sensor.probe import BpfProbe
from otel_lens.signals.time_budget.facts import SlowSpan
from otel_lens.signals.time_budget.shared_work import SharedWork
from otel_lens.timeline import span_log
from otel_lens.timeline.foreign import Foreign
from otel_lens.timeline.ledger import Budget, Ledger, Unfinished, keep_slowest
from otel_lens.timeline.logs import Logs
from otel_lens.timeline.process_checks import alive
from otel_lens.timeline.waits import WaitDecoder, Waits

log = logging.getLogger(__name__)

#: By then the `context` probe has looked at the process, so the kernel can read its spans.
_AFTER_CONTEXT_S = 0.03
_PARTS = {key: part for part, key in timeline.TIME.items()}
_NO_TIME = dict.fromkeys(timeline.TIME.values(), 0.0)


class TimeBudgetProbe(BpfProbe):
    name = "time_budget"
    always = True
    settings = (
        Setting("time_budget.enabled", boolean, True, "Whether application spans get a time budget."),
        Setting("time_budget.threshold", duration, "10ms", "A span longer than this gets a time budget."),
        Setting("time_budget.slow", duration, "100ms", "A span this long gets a `time_budget` verdict too."),
    )

    def start(self) -> None:
        """The hooks fire for the whole host, so they wait for the first publisher."""
        shared, settings = self.shared, self.shared.settings
        self._enabled = settings["time_budget.enabled"] and settings["spans.level"] in ("traced", "all")
        self._attached = self._finishing = False
        self._decoder = WaitDecoder(self.object.layouts.named("budget_part"))
        self._logs = Logs(shared, self.name, settings["time_budget.threshold"])
        self._foreign = Foreign(settings["time_budget.threshold"])
        self._shared_work = SharedWork()
        shared.held.callback(self._logs.close)
        if self._enabled:
            shared.discovery.subscribe(b"memfd:OTEL_CTX", self._attach)
            shared.discovery.subscribe(span_log.LABEL, self._look)

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        self._attach()
        return variables | {context.HANDOVER: self._logs.handover_name()} if self._attached else variables

    def _attach(self, _pid: int = 0) -> None:
        if self._attached or not self._enabled:
            return
        try:
            super().start()
        except LensError as error:
            self._enabled = False
            self.blind_spots.append(error)
            log.warning("The %s probe is off. %s", self.name, error)
        else:
            self._attached = True
            state = self.shared.kernel.maps["budget_state"]
            state.put(0, state.Value(on=True))

    def _look(self, pid: int) -> None:
        self._attach()
        if self._attached:
            self.shared.discovery.later(_AFTER_CONTEXT_S, self._logs.find, pid)

    def finish(self) -> None:
        self._finishing = True

    def prepare(self) -> None:
        self._logs.gather()

    def collect(self, batch: Batch) -> None:
        if not (self._attached and self.shared.kernel.state.publishing):
            return
        cut = self.shared.kernel.state.epoch_began
        self._logs.read()
        self._keep_slowest(cut)
        self._take_waits()
        processes = self._logs.processes.values()
        if any(drop.probe == self.name and drop.lossy for drop in batch.drops):
            for process in processes:
                process.ledger.whole_since = max(process.ledger.whole_since, cut)
        publishers = {owner for process in processes if (owner := self.shared.owners.of_pid(process.pid))}
        self._shared_work.note(batch, cut, publishers)

        tracing = {process.pid for process in processes if process.sieve.saw_spans}
        for owner, budgets in self._settle(cut, batch.end_ns - cut):
            self._send(batch, owner, budgets)
            batch.intervals += self._shared_work.summaries(owner, budgets, tracing)
        self._logs.close_finished()

    def withdraw(self, batch: Batch, dropped: list[Interval]) -> None:
        """A verdict must not hang from a budget that is not sent."""
        gone = {span.span_id for span in dropped if span.name == timeline.BUDGET_SPAN}
        batch.facts = [f for f in batch.facts if not (isinstance(f, SlowSpan) and f.budget.span_id in gone)]

    def _keep_slowest(self, cut: int) -> None:
        """No budget is built that the span budget is sure to drop."""
        ledgers: dict[Workload, list[Ledger]] = defaultdict(list)
        for process in self._logs.processes.values():
            if process.ledger.unsettled and (owner := self.shared.owners.of_pid(process.pid)):
                ledgers[owner.workload].append(process.ledger)
        for own in ledgers.values():
            refused = keep_slowest(own, cut, self.shared.kernel.state.allowance)
            self.shared.losses.add(self.name, "span_budget", refused)

    def _take_waits(self) -> None:
        kernel, owners = self.shared.kernel, self.shared.owners
        ledgers = defaultdict(list)
        for process in self._logs.processes.values():
            ledgers[process.pid].append(process.ledger)
        for pid, span_id, waits in self._foreign.release(ledgers):
            if span := ledgers[pid][-1].spans.get(span_id):
                span.waited.add(waits)
        epoch = kernel.state.epoch
        ledgers_of = functools.cache(lambda identifier: ledgers.get(owners[identifier].pid or 0, ()))
        for key, sums in kernel.maps["budget_sums"].take(lambda key: key.epoch != epoch):
            own, ids = ledgers_of(key.owner), bytes(key.span)
            for ledger in own:
                if span := ledger.spans.get(ids[16:]):
                    span.waited.add(self._decoder.summed(key, sums))
            if not own and not self._foreign.add(
                owners[key.owner], SpanRef(ids[:16], ids[16:]), self._decoder.summed(key, sums)
            ):
                self.shared.losses.add(self.name, "open_spans_full")

    def _settle(self, cut: int, to_unix: int) -> Iterator[tuple[Owner, list[Budget]]]:
        processes = [process for process in self._logs.processes.values() if process.ledger.unsettled]
        if not processes and not self._foreign.spans:
            return
        unfinished = self._unfinished(cut)
        for process in processes:
            budgets = list(process.ledger.settle(cut, unfinished))
            if owner := self.shared.owners.of_pid(process.pid):
                yield owner, budgets
            else:
                self.shared.losses.add(self.name, "owner_unknown", len(budgets))
        may_go_on = functools.cache(lambda pid: not self._finishing and (not pid or alive(pid)))
        yield from self._foreign.settle(cut, to_unix, unfinished, may_go_on).items()

    def _unfinished(self, cut: int) -> Unfinished:
        unfinished: dict[bytes, list[Waits]] = defaultdict(list)
        for _, thread in self.shared.kernel.maps["budget_threads"].items():
            if thread.wait.since and not 0 < thread.wait.until <= cut:
                unfinished[bytes(thread.key.span)[16:]].append(self._decoder.latest(thread))
        return unfinished

    def _send(self, batch: Batch, owner: Owner, budgets: list[Budget]) -> None:
        slow_ns = self.shared.settings["time_budget.slow"]
        spent: dict[str, float] = defaultdict(float)
        for parent, start, end, causes, partial, outermost, after_the_fact, observed_ns in budgets:
            counted = outermost * min(observed_ns / (end - start), 1)
            seconds = _NO_TIME.copy()
            for (part, _), ns in causes.items():
                seconds[timeline.TIME[part]] += ns / 1e9
                spent[part] += ns * counted
            attributes: Attributes = {
                timeline.SUMMARY: _summary(seconds, (end - start) / 1e9),
                **seconds,
                timeline.PARTIAL: partial,
            }
            span = Interval(
                timeline.BUDGET_SPAN, owner, start, end, attributes, parent, longest_ns=end - start
            )
            batch.intervals.append(span)
            if end - start >= slow_ns and not after_the_fact:
                batch.facts.append(SlowSpan(span, causes, partial))
        batch.readings += [
            Reading(timeline.SPAN_TIME, owner.workload, {timeline.PART: part}, ns / 1e9)
            for part, ns in spent.items()
            if ns
        ]


def _summary(seconds: dict[str, float], whole: float) -> str:
    large = [key for key, part in seconds.items() if part and 100 * part >= whole]
    large.sort(key=seconds.__getitem__, reverse=True)
    return ", ".join([f"{_PARTS[key]} {round(seconds[key] / whole * 100)}%" for key in large])


PROBE = TimeBudgetProbe
