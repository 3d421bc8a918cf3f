"""A span for each process, folded where there are so many that they would bury a trace."""

from collections import defaultdict

from otel_lens.model import Interval, Owner
from otel_lens.semconv import common, process
from otel_lens.signals.process.exits import ExitedProcess, status_attributes

#: How many processes get a span of their own in each tick. Those that failed come first, then the longest.
_ALONE = 20


def spans(ended: list[ExitedProcess], offset: int) -> list[Interval]:
    """Returns a span for each of the first few processes, and one for each group of similar others."""
    ended.sort(key=lambda one: (one.notice.status == 0, one.notice.start - one.notice.end))
    alike = defaultdict(list)
    for one in ended[_ALONE:]:
        alike[one.owner.workload, one.parent, one.notice.status, one.notice.out_of_memory].append(one)
    return [_span(group, offset) for group in (*([one] for one in ended[:_ALONE]), *alike.values())]


def _span(group: list[ExitedProcess], offset: int) -> Interval:
    first = group[0]
    lifetimes = [one.notice.end - one.notice.start for one in group]
    attributes = {
        **status_attributes(first.notice.status),
        common.EXIT_CODE: first.code,
        common.COUNT: len(group),
        common.BUSY_TIME: sum(lifetimes) / 1e9,
    }
    if first.notice.out_of_memory:
        attributes[common.ERROR_TYPE] = "oom_kill"
    elif attributes[process.OUTCOME] == "crash":
        attributes[common.ERROR_TYPE] = attributes[process.SIGNAL]
    if len(group) == 1 and first.parent_pid:
        attributes[process.PARENT_PID] = first.parent_pid
    if len(group) == 1 and first.arguments:
        attributes[process.ARGUMENTS] = first.arguments
    return Interval(
        process.LIFE_SPAN,
        first.owner if len(group) == 1 else Owner(first.owner.workload),
        min(one.notice.start for one in group) + offset,
        max(one.notice.end for one in group) + offset,
        attributes,
        first.parent,
        process.EXIT,
        max(lifetimes),
    )
