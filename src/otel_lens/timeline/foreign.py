"""Spans of publishers that keep no log. Only their waits are known, and not when they begin or end."""

from collections.abc import Callable, Container, Iterator

from otel_lens.model import Owner, SpanRef
from otel_lens.timeline.ledger import MOST_OPEN, Budget, Unfinished
from otel_lens.timeline.waits import NEVER, OTHER, Waited, Waits, scaled

#: With a tick of a second, a budget leaves within 2 s of its span's last wait.
_QUIET_NS = 800_000_000


class Foreign:
    def __init__(self, shortest_ns: int) -> None:
        self._shortest_ns = shortest_ns
        self.spans: dict[tuple[Owner, SpanRef], Waited] = {}

    def add(self, owner: Owner, span: SpanRef, waits: Waits) -> bool:
        """False if there is no room."""
        if len(self.spans) >= MOST_OPEN and (owner, span) not in self.spans:
            return False
        self.spans.setdefault((owner, span), Waited()).add(waits)
        return True

    def release(self, logged: Container[int]) -> Iterator[tuple[int, bytes, Waits]]:
        """Gives up the waits of the processes that have turned out to have a log."""
        for owner, span in list(self.spans):
            if owner.pid and owner.pid in logged:
                for waits in self.spans.pop((owner, span)).values():
                    yield owner.pid, span.span_id, waits

    def settle(
        self, cut: int, to_unix: int, unfinished: Unfinished, may_go_on: Callable[[int | None], bool]
    ) -> dict[Owner, list[Budget]]:
        """A budget runs from its span's first wait to the end of its last."""
        budgets: dict[Owner, list[Budget]] = {}
        for (owner, span), waited in list(self.spans.items()):
            end = max(waits.until for waits in waited.values())
            if (cut - end < _QUIET_NS or span.span_id in unfinished) and may_go_on(owner.pid):
                continue
            del self.spans[owner, span]
            start = min(waits.first for waits in waited.values())
            if end - start > self._shortest_ns:
                causes = waited.before(NEVER)
                causes[OTHER] += max(end - start - sum(causes.values()), 0)
                times = start + to_unix, end + to_unix
                budget = Budget(span, *times, scaled(causes, end - start), True, observed_ns=end - start)
                budgets.setdefault(owner, []).append(budget)
        return budgets
