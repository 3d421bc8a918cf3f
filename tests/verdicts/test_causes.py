"""One cause is told once, and first; and rules that judge each batch."""

import pytest
from verdicts.batches import APP, NEIGHBOUR, Watch, connects, retransmits

from otel_lens.model import SpanRef
from otel_lens.semconv.tcp import NET_CONNECT_FAIL, RETRANSMIT
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.rule import Finding, Wording, rule


@pytest.fixture
def declare(monkeypatch):
    """Makes a rule that finds a caution in every retransmit, for this test alone."""

    def declare(seen=lambda window: None, parent=None, **options):
        def find(window, limits):
            seen(window)
            return [
                Finding("caution", "it", (), {}, (), owner=tally.owner, parent=parent)
                for tally in window.tallies(RETRANSMIT)
            ]

        monkeypatch.setitem(RULES, "deep", None)
        wording = {"it": Wording("It is {affected}.", "Mend it.")}
        rule("deep", probe="tcp", reads=(RETRANSMIT,), wording=wording, **options)(find)
        monkeypatch.setattr("verdicts.batches.SETTINGS", [s for r in RULES.values() for s in r.settings()])
        return Watch()

    return declare


def test_a_cause_is_told_before_its_effect_without_waiting_for_its_hold(declare):
    watch = declare(explains=(NET_CONNECT_FAIL,))
    verdicts = watch.tick(retransmits(1), connects(6, "ECONNREFUSED"), times=5)
    assert [(v.kind, v.caused_by) for v in verdicts] == [("deep", None), (NET_CONNECT_FAIL, "deep")]
    assert verdicts[0].time_ns == verdicts[1].time_ns


def test_another_workloads_fault_explains_nothing(declare):
    verdicts = declare(explains=(NET_CONNECT_FAIL,)).tick(
        retransmits(1, NEIGHBOUR), connects(6, "ECONNREFUSED")
    )
    assert [(verdict.kind, verdict.caused_by) for verdict in verdicts] == [(NET_CONNECT_FAIL, None)]


def test_an_effect_can_declare_its_cause(declare):
    watch = declare(explained_by=(NET_CONNECT_FAIL,))
    verdicts = watch.tick(retransmits(1), connects(6, "ECONNREFUSED"), times=5)
    assert [(v.kind, v.caused_by) for v in verdicts] == [(NET_CONNECT_FAIL, None), ("deep", NET_CONNECT_FAIL)]
    assert RULES[NET_CONNECT_FAIL].effects() == ("deep",)


def test_a_rule_can_have_its_own_hold(declare):
    watch = declare(hold_s=6)
    assert watch.tick(retransmits(1), times=6) == []
    assert [verdict.summary for verdict in watch.tick(retransmits(1))] == ["It is app (pid 7)."]


def test_a_rule_for_each_batch_speaks_every_time_and_knows_the_open_incidents(declare):
    alarms, span = [], SpanRef(b"t" * 16, b"s" * 8)
    watch = declare(lambda window: alarms.append(window.open_incidents), span, per_batch=True)
    verdicts = watch.tick(retransmits(1), connects(6, "ECONNREFUSED"), times=2)
    assert [(v.parent, v.incident_id) for v in verdicts if v.kind == "deep"] == [(span, None)] * 2
    assert [alarm[:3] for alarm in alarms[0]] == [(NET_CONNECT_FAIL, "caution", APP.workload)]
