import pytest
from verdicts.batches import APP, Watch, connects, process, retransmits, steady

from otel_lens.loader.objects import ProbeObject
from otel_lens.model import Tally, Totals
from otel_lens.semconv.tcp import DROP, LISTEN_OVERFLOW, LOCAL_ADDRESS, LOCAL_PORT, REASON

SERVER = process("server", 9)


def overflows(count, bound="10.0.0.7", port=6379):
    return Tally(
        DROP, SERVER, {REASON: LISTEN_OVERFLOW, LOCAL_ADDRESS: bound, LOCAL_PORT: port}, Totals(count)
    )


@pytest.mark.parametrize(("count", "levels"), [(9, []), (10, ["caution"]), (100, ["warning"])])
def test_one_burst_is_enough(count, levels):
    assert [verdict.level for verdict in Watch().tick(overflows(count))] == levels


def test_the_listener_is_named():
    (verdict,) = Watch().tick(overflows(23, "::", 8080))
    assert (verdict.culprit, verdict.owner) == (("[::]:8080",), SERVER)
    assert "'sport = :8080'" in verdict.next_step


@pytest.mark.system
def test_every_reason_has_words():
    probe = ProbeObject("tcp")
    reasons = [
        reason.name.removeprefix("REASON_") for reason in probe.layouts.named("tcp_drop_reason") if reason
    ]
    probe.close()
    for reason in reasons:
        own_queue = reason in (LISTEN_OVERFLOW, "SOCKET_RCVBUFF")
        attributes = {REASON: reason, **({LOCAL_ADDRESS: "::1", LOCAL_PORT: 53} if own_queue else {})}
        (verdict,) = Watch().tick(Tally(DROP, APP, attributes, Totals(23)), retransmits(1))
        assert reason in verdict.summary and verdict.culprit == ("[::1]:53" if own_queue else reason,)


@pytest.mark.parametrize(
    ("bound", "client", "to", "port", "cause"),
    [
        ("10.0.0.7", APP, "10.0.0.7", 6379, "net_drop"),
        ("0.0.0.0", APP, "10.0.0.7", 6379, "net_drop"),
        ("::", SERVER, "127.0.0.1", 6379, "net_drop"),
        ("10.0.0.7", APP, "10.0.0.8", 6379, None),
        ("0.0.0.0", APP, "10.0.0.7", 5432, None),
        ("0.0.0.0", SERVER, "10.0.0.8", 6379, None),
    ],
)
def test_it_explains_only_what_concerns_that_listener(bound, client, to, port, cause):
    lost = connects(20, owner=client, ms=1000, to=to, port=port, syns=1)
    verdicts = steady(overflows(20, bound), lost, retransmits(20, client, to=to, port=port))
    assert verdicts[0].kind == "net_drop"
    effects = {(verdict.kind, verdict.caused_by) for verdict in verdicts if verdict.kind != "net_drop"}
    assert effects == {("net_connect_slow", cause), ("net_retrans", cause)}


@pytest.mark.parametrize(("error", "cause"), [("ETIMEDOUT", "net_drop"), ("ECONNREFUSED", None)])
def test_it_explains_timeouts_but_not_refusals(error, cause):
    assert Watch().tick(overflows(20), connects(7, error))[1].caused_by == cause


def test_a_full_send_queue_explains_its_own_workloads_retransmits():
    full = Tally(DROP, APP, {REASON: "QDISC_DROP"}, Totals(20))
    verdicts = steady(full, retransmits(20), retransmits(20, SERVER))
    assert {(v.owner, v.caused_by) for v in verdicts if v.kind == "net_retrans"} == {
        (APP, "net_drop"),
        (SERVER, None),
    }


def test_tcp_that_a_bandwidth_limit_only_slows_down_is_healthy():
    assert not steady(Tally(DROP, APP, {REASON: "QDISC_DROP"}, Totals(300)))
