"""How the publisher's sums and the kernel's become one budget, when they do not simply add up."""

from collections import defaultdict

from otel_lens.timeline.slow_spans import Waits, split
from otel_lens.timeline.span_log import LoggedSpan
from otel_lens.timeline.span_log_layout import CUT_OFF, OUTLIVED

SPAN = LoggedSpan(b"span", b"trace", 7, 0, 10**18, 1000, 1000, 1000, 1000, 100, 1, 0)


def parts(count, last="other", unsettled=(), waited=None, **span):
    """Returns the parts that are not 0, and whether the budget is partial."""
    waits = Waits(defaultdict(int, {(part, ""): ns for part, ns in (waited or {}).items()}), count, last)
    causes, partial = split(SPAN._replace(**span), waits, lambda: {SPAN.account: unsettled})
    return {part: ns for (part, _), ns in causes.items() if ns}, partial


def test_a_wait_that_no_hook_saw_is_other_and_never_computing():
    assert parts(0) == ({"cpu": 100, "other": 900}, True)
    assert parts(1, waited={"disk": 400}, switches=2) == ({"cpu": 100, "disk": 400, "other": 500}, True)


def test_time_that_a_thread_lost_without_leaving_its_cpu_is_a_wait_for_a_cpu():
    assert parts(0, switches=0, cpu=700) == ({"cpu": 700, "runqueue": 300}, False)


def test_a_wait_that_is_in_no_sums_yet_takes_the_rest_only_if_it_is_the_only_one_missing():
    waiting = [(("network", ""), 5000)]
    assert parts(0, unsettled=waiting) == ({"cpu": 100, "network": 900}, False)
    assert parts(0, unsettled=waiting, switches=2) == ({"cpu": 100, "other": 900}, True)
    assert parts(0, unsettled=[(("network", ""), 200)]) == ({"cpu": 100, "network": 200, "other": 700}, True)


def test_a_wait_that_outlasts_the_span_is_cut():
    waited = {"sleep": 600, "network": 5000}
    assert parts(2, "network", waited=waited, flags=OUTLIVED) == (
        {"cpu": 100, "sleep": 600, "network": 300},
        False,
    )


def test_spinning_in_a_gpu_call_is_no_computing_and_sleeping_in_it_counts_once():
    waited = {"gpu_sync": 800, "gpu_blocked": 300}
    assert parts(1, waited=waited, cpu=700) == ({"cpu": 200, "gpu_sync": 800}, False)


def test_time_on_no_thread_is_await_unless_children_were_cut_off():
    span = {"held": 100, "worked": 100, "switches": 0}
    assert parts(0, **span) == ({"cpu": 100, "await": 900}, False)
    assert parts(0, **span, flags=CUT_OFF) == ({"cpu": 100, "other": 900}, True)
