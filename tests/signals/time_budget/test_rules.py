import pytest
from verdicts.batches import APP, MS, NEIGHBOUR, Watch, connects, requests

from otel_lens.model import Interval, SpanRef
from otel_lens.semconv.timeline import TIME
from otel_lens.signals.block.facts import DiskLoad
from otel_lens.signals.time_budget.facts import SlowSpan
from otel_lens.signals.time_budget.rules import MOST_A_WORKLOAD


def slow(owner=APP, *, partial=False, **parts):
    """Each part is milliseconds, or those by culprit."""
    causes = {
        (part, culprit): ms * MS
        for part, spent in parts.items()
        for culprit, ms in (spent if isinstance(spent, dict) else {"": spent}).items()
    }
    ns, parent = sum(causes.values()), SpanRef(bytes(range(16)), bytes(range(8)))
    return SlowSpan(Interval("time budget", owner, MS, MS + ns, {}, parent, longest_ns=ns), causes, partial)


def test_it_names_the_cause_and_its_culprit_under_the_budget():
    span = slow(cpu=100, network={"10.0.0.7:6379": 290, "10.0.0.8:53": 10})
    watch = Watch(whole_life=True)
    (verdict,) = watch.tick(span) + watch.tick() + watch.finish()
    assert verdict.summary == "Waiting for 10.0.0.7:6379 takes 75% of this span (300 ms of 400 ms)."
    assert (verdict.level, verdict.culprit, verdict.incident_id) == ("ok", ("10.0.0.7:6379",), None)
    assert (verdict.parent, verdict.owner) == (span.budget.ref, APP)
    assert span.budget.start_ns < verdict.time_ns < span.budget.end_ns


@pytest.mark.parametrize("part", [part for part in TIME if part != "cpu"])
@pytest.mark.parametrize("partial", [False, True])
def test_every_cause_is_worded(part, partial):
    (verdict,) = Watch().tick(slow(partial=partial, cpu=100, **{part: {"\x1b[2J": 100}}))
    assert (verdict.evidence["cause"], verdict.evidence["share"]) == (part, 0.5)
    assert ("could be seen" in verdict.summary) == partial


@pytest.mark.parametrize(
    "span",
    [slow(cpu=400), slow(cpu=101, disk=100), slow(disk=90, lock=90, sleep=90), slow(partial=True, other=400)],
)
def test_computing_and_mixed_spans_get_none(span):
    assert not Watch().tick(span)


def test_no_culprit_is_named_if_none_stands_out():
    (verdict,) = Watch().tick(slow(network={f"10.0.0.{host}:80": 10 for host in range(20)}))
    assert not verdict.culprit and verdict.summary.startswith("Waiting for the network takes")


def test_it_is_an_alarm_only_if_its_cause_is_a_fault_in_that_workload():
    watch = Watch()
    (fault,) = watch.tick(requests(30, 300), DiskLoad("sda", 30, 0, 9000 * MS, 9000 * MS), times=8)
    told = watch.tick(slow(disk={"sda": 500}), slow(sleep=400), slow(NEIGHBOUR, disk=300))
    assert [verdict.level for verdict in told] == [fault.level, "ok", "ok"]
    assert fault.level == "warning" and "`disk_slow`" in told[0].next_step


def test_a_network_fault_concerns_only_the_spans_that_waited_for_its_peer():
    watch = Watch()
    (fault,) = watch.tick(connects(1, ms=1000, syns=1))
    same, other = watch.tick(slow(network={"10.0.0.7:6379": 500}), slow(network={"10.0.0.8:80": 400}))
    assert (same.level, same.caused_by) == ("caution", fault.kind)
    assert same.next_step.endswith(fault.next_step)
    assert (other.level, other.caused_by) == ("ok", None)


def test_a_flood_is_limited_to_the_slowest_and_hides_no_other_cause_or_workload():
    flood = [slow(sleep=200 + ms) for ms in range(500)]
    told = Watch().tick(*flood, slow(disk=100), slow(NEIGHBOUR, lock=100))
    assert len(told) == MOST_A_WORKLOAD + 1
    assert {verdict.case for verdict in told} == {"sleep", "disk", "lock"}
    assert min(verdict.evidence["duration"] for verdict in told if verdict.case == "sleep") > 0.68


def test_a_span_that_is_not_current_for_its_work_points_to_its_parent():
    (verdict,) = Watch().tick(slow(cpu=1, **{"await": 200}))
    assert "while another span is current" in verdict.summary
    assert "its parent's time budget" in verdict.next_step and "event loop" not in verdict.next_step
