"""Outside a guest, watch only programs with a private C library: the probe attaches to what it finds."""

import os
import socket

import pytest
from lab import dns
from lab.watching import python
from verdicts.batches import Watch

from otel_lens.semconv.dns import LOOKUP, NAME, OTHER_NAMES

PROBES = "dns"


@pytest.fixture(autouse=True)
def _resolver(netns):
    with dns.resolver():
        yield


def look_up(watch, names, libc="glibc"):
    with dns.attached(watch, libc) as process:
        output = process.communicate(b"".join(os.fsencode(name) + b"\n" for name in names))[0]
    seen = watch.read()
    seen.process, seen.output = process, [int(code) for code in output.split()]
    return seen


def verdicts(seen):
    judge = Watch(whole_life=True)
    return {verdict.kind: verdict for verdict in judge.tick(*seen.tallies) + judge.finish()}


@pytest.mark.parametrize("libc", [pytest.param("glibc", marks=pytest.mark.portable("5.10")), "musl"])
def test_known_lookups_come_out_exactly(watch, libc):
    seen = look_up(watch, ["good.test"] * 23 + ["gone.test"] * 7 + ["slow.test"] * 2, libc)
    assert seen.output == [0] * 23 + [socket.EAI_NONAME] * 7 + [0] * 2
    assert seen.total(LOOKUP, {NAME: "good.test", "error.type": None}).count == 23
    assert seen.total(LOOKUP, {NAME: "gone.test", "error.type": "EAI_NONAME"}).count == 7
    assert seen.total(LOOKUP).count == 32
    assert 2 * dns.SLOW_S * 1e9 < seen.total(LOOKUP, {NAME: "slow.test"}).busy_ns < seen.duration_ns
    assert len(seen.spans("dns lookup", {NAME: "slow.test"})) == 2
    assert {tally.owner.pid for tally in seen.tallies} == {seen.process.pid}


@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_addresses_are_no_lookups(watch, libc):
    addresses = ["10.0.0.7", "255.255.255.255", "::1", "2001:db8::7", "fe80::1%lo", ""]
    seen = look_up(watch, [*addresses, "10.0.0.7.good.test", "1.1.1.1.1.1.1.1.1.good.test"], libc)
    assert {t.attributes[NAME] for t in seen.of(LOOKUP)} == {
        "10.0.0.7.good.test",
        "1.1.1.1.1.1.1.1.1.good.test",
    }


def test_a_thread_that_is_cancelled_in_a_lookup_runs_its_destructors(watch):
    with dns.attached(watch, "glibc") as process:
        assert process.communicate(b"cancel\ngood.test\n")[0] == b"destroyed\ncancelled\n0\n"
    assert watch.read().total(LOOKUP).count == 1


def test_healthy_lookups_get_no_verdict(watch):
    seen = look_up(watch, ["good.test"] * 211)
    assert seen.total(LOOKUP).count == 211
    judge = Watch(whole_life=True, dns_slow={"caution": "5s"})  # a busy machine delays the stub
    assert judge.tick(*seen.tallies) + judge.finish() == []


def test_slow_lookups_name_the_name(watch):
    (verdict,) = verdicts(look_up(watch, ["good.test"] * 93 + ["slow.test"] * 11)).values()
    assert (verdict.kind, verdict.culprit[0]) == ("dns_slow", "slow.test")


@pytest.mark.parametrize(
    ("names", "culprit", "case"),
    [
        (["gone.test"] * 7, "gone.test", "no_such_name"),
        (["broken.test"] * 7, "broken.test", "no_answer"),
        ([f"node{number}.cluster.test" for number in range(23)], "*.cluster.test", "no_such_name"),
    ],
)
def test_failures_name_the_name_else_its_parent(watch, names, culprit, case):
    verdict = verdicts(look_up(watch, names))["dns_fail"]
    assert (verdict.culprit, verdict.case, verdict.evidence["failures"]) == ((culprit,), case, len(names))


def test_a_name_is_untrusted_text_of_bounded_length(watch):
    hostile = b"\x1b[2J$(id) '\xff.test"
    seen = look_up(watch, [hostile] * 7 + ["a" * 3000])
    assert {tally.attributes[NAME] for tally in seen.of(LOOKUP)} == {
        hostile.decode(errors="replace"),
        "a" * 255,
    }
    assert "-- '\\x1b[2J$(id) '\"'\"'\ufffd.test'`" in verdicts(seen)["dns_fail"].next_step


@pytest.mark.guest("6.1", "6.12")
def test_run_sees_a_commands_first_lookup(watch):
    watch.sensor.environment({})
    assert any(library.pinned for library in watch.probe("dns").libraries.known)
    seen = watch(python("import _socket; _socket.getaddrinfo(b'localhost', 80)"))
    assert seen.total(LOOKUP, {NAME: "localhost"}).count == 1


def test_a_flood_of_names_is_counted_whole_under_few(watch):
    """No label may be this long, so the library refuses each at once."""
    seen = look_up(watch, [f"{number:x<70}.flood.test" for number in range(20_011)])
    assert seen.total(LOOKUP).count == 20_011
    names = {tally.attributes[NAME] for tally in seen.of(LOOKUP)} - {OTHER_NAMES}
    assert 0 < len(names) <= 500 * (seen.duration_ns // 10**9 + 2)
    assert verdicts(seen)["dns_fail"].culprit == ("*.flood.test",)
    open_lookups = watch.sensor.shared.kernel.maps["dns_lookups"].items()
    assert seen.process.pid not in {thread >> 32 for thread, _ in open_lookups}
