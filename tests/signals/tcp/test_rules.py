import pytest
from verdicts.batches import AGENT, APP, NEIGHBOUR, Watch, connects, process, retransmits, steady

REFUSED = "ECONNREFUSED"


def test_six_refusals_in_one_second_beside_a_busy_neighbour():
    (verdict,) = Watch().tick(connects(6, REFUSED), connects(50_000, None, NEIGHBOUR))
    assert (verdict.kind, verdict.level, verdict.owner) == ("net_connect_fail", "caution", APP)
    assert verdict.culprit == ("10.0.0.7:6379",)
    assert verdict.summary == (
        "In 1 s, 6 connections from app (pid 7) to 10.0.0.7:6379 failed: all were refused (ECONNREFUSED)."
    )


def test_failures_count_only_within_ten_seconds():
    watch = Watch(whole_life=True)
    for _ in range(5):
        assert watch.tick(connects(4, REFUSED)) + watch.tick(times=9) == []
    assert watch.finish() == []
    told = watch.tick(connects(4, REFUSED)) + watch.tick(times=8) + watch.tick(connects(1, REFUSED))
    assert len(told + watch.finish()) == 1


@pytest.mark.parametrize(
    ("error", "case", "advice"),
    [
        (REFUSED, "refused", "ss -ltnp 'sport = :6379'"),
        ("ETIMEDOUT", "timed_out", "nc -vz -w 5 10.0.0.7 6379"),
        ("ECANCELED", "abandoned", "connect timeout"),
        ("ENETUNREACH", "no_route", "ip route get 10.0.0.7"),
        ("EADDRNOTAVAIL", "no_ports", "ip_local_port_range"),
        ("EPERM", "forbidden", "nft list ruleset"),
        ("ECONNRESET", "other", "server's log"),
    ],
)
def test_each_cause_has_its_own_next_step(error, case, advice):
    (verdict,) = Watch().tick(connects(50, error, ms=300))
    assert (verdict.level, verdict.case) == ("warning", case)
    assert advice in verdict.next_step


def test_the_next_step_tries_a_peer_that_had_the_commonest_error():
    refused = (connects(4, REFUSED, port=port) for port in (80, 81))
    (verdict,) = Watch().tick(connects(6, "ETIMEDOUT", to="10.9.9.9"), *refused)
    assert "most were refused" in verdict.summary and "on 10.0.0.7" in verdict.next_step


@pytest.mark.parametrize(
    ("peers", "culprit"),
    [
        ([(f"2001:db8:0:1::{n}", 443) for n in range(1, 13)], ("2001:db8:0:1::/64",)),
        ([(f"2001:db8:0:1::{n}", 443) for n in range(1, 6)], ("2001:db8:0:1::/64",)),
        ([("2001:db8::1", 443)] * 6, ("[2001:db8::1]:443",)),
        ([("10.0.0.7", port) for port in range(1, 13)], ("10.0.0.7",)),
        ([("::ffff:10.0.0.7", port) for port in range(1, 13)], ("10.0.0.7",)),
        ([("10.0.0.1", 1)] * 9 + [("10.0.0.2", 1)] * 2 + [("10.0.0.3", 1)], ("10.0.0.1:1", "10.0.0.2:1")),
        ([(f"10.0.0.{n}", 1) for n in range(5)], tuple(f"10.0.0.{n}:1" for n in range(5))),
        ([(f"10.0.0.{n}", 1) for n in range(12)], ()),
    ],
)
def test_culprits_are_regrouped_until_some_stand_out(peers, culprit):
    (verdict,) = Watch().tick(*(connects(1, REFUSED, to=to, port=port) for to, port in peers))
    assert verdict.culprit == culprit
    assert all(name in verdict.summary for name in culprit or ["many different peers"])


@pytest.mark.parametrize(
    "seen",
    [
        (connects(500),),
        (connects(60, "ECANCELED", ms=150), connects(60)),
        (
            connects(60, "ENETUNREACH", to="2001:db8::1"),
            connects(60, "EADDRNOTAVAIL", to="::1"),
            connects(60),
        ),
        (connects(60, REFUSED, to="::1"), connects(60, to="127.0.0.1")),
        (connects(60, REFUSED, to="127.0.0.1"), connects(60, to="::1")),
        (connects(2, ms=190),),
        (connects(50, ms=150),),
        (retransmits(9),),
    ],
)
def test_a_healthy_client(seen):
    assert steady(*seen) == []


@pytest.mark.parametrize("accepted", [{"port": 80}, {"owner": NEIGHBOUR}])
def test_another_port_or_process_excuses_no_refusal(accepted):
    (verdict,) = Watch().tick(connects(6, REFUSED, to="::1"), connects(6, to="127.0.0.1", **accepted))
    assert verdict.culprit == ("[::1]:6379",)


def test_a_few_failures_in_many_workloads_count_only_if_they_share_a_peer():
    owners = [process(f"job{n}") for n in range(12)]
    (verdict,) = Watch().tick(*(connects(1, REFUSED, owner) for owner in owners))
    assert (verdict.owner, verdict.culprit) == (AGENT, ("10.0.0.7:6379",))
    assert (
        Watch().tick(*(connects(1, REFUSED, owner, to=f"10.1.0.{n}") for n, owner in enumerate(owners))) == []
    )


@pytest.mark.parametrize(("lost", "level"), [(1, "caution"), (50, "warning")])
def test_a_lost_syn_is_told_at_once(lost, level):
    (verdict,) = Watch().tick(connects(lost, ms=1020, syns=1), connects(500, to="10.1.1.1"))
    assert (verdict.kind, verdict.level, verdict.case) == ("net_connect_slow", level, "lost_syn")
    assert verdict.culprit == ("10.0.0.7:6379",)


def test_slow_answers_name_the_slow_peer_and_not_the_busy_one():
    (verdict,) = steady(connects(20, ms=300), connects(500, to="10.1.1.1"), connects(90_000, None, NEIGHBOUR))
    assert (verdict.level, verdict.case, verdict.culprit) == ("caution", "slow_answer", ("10.0.0.7:6379",))
    assert 0.2 < verdict.evidence["p99"] <= 0.3


@pytest.mark.parametrize(
    ("rate", "port", "level", "culprit"),
    [(10, 6379, "caution", "10.0.0.7:6379"), (100, None, "warning", "10.0.0.7")],
)
def test_retransmits(rate, port, level, culprit):
    (verdict,) = steady(retransmits(rate, port=port))
    assert (verdict.kind, verdict.level, verdict.culprit) == ("net_retrans", level, (culprit,))
    assert f"{rate} a second" in verdict.summary


def test_a_search_for_displays_is_no_failure_but_one_dead_server_among_those_ports_is():
    search = [connects(8, "ECONNREFUSED", to="127.0.0.1", port=port) for port in range(6000, 6010)]
    assert Watch().tick(*search) == []
    (verdict,) = Watch().tick(search[6])
    assert (verdict.kind, verdict.culprit) == ("net_connect_fail", ("127.0.0.1:6006",))
