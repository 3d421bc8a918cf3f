import io
import re

import pytest
from export.samples import (
    AGENT,
    NOW,
    OWNER,
    READ,
    REFUSED,
    SECOND,
    interval,
    tally,
    verdict,
    wait_verdict,
    workload,
)

from otel_lens.model import Owner, Workload
from otel_lens.model.records import Point
from otel_lens.report import Report, tables, verdict_groups
from otel_lens.semconv import block, common, tcp


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")


def printed(*records, to=io.StringIO):
    report, file = Report(), to()
    for record in records:
        report.add(record)
    report.print(file)
    return file.getvalue()


def point(metric, attributes, value, whose=OWNER.workload):
    return Point(metric, whose, attributes, NOW - SECOND, NOW, value)


def entries(text):
    return re.findall(r"^(?:WARNING|CAUTION|NOTE) +(\w+)", text, re.M)


def rows(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def test_silence_does_not_pass_for_health():
    assert "nothing was seen" in printed()
    assert "nothing was seen" in printed(interval("run true"), point(common.INCIDENTS_OPEN, {}, 0))
    assert printed(interval()) == "otel-lens: no alarm was raised.\n"
    assert printed(point(block.IO, READ, 1)).startswith("otel-lens: no alarm was raised.\n")


def test_a_verdict_names_its_host_only_where_there_are_several():
    elsewhere = Workload("other", "checkout", {"host.name": "node-2"})
    assert "on node" not in printed(verdict(), point(block.IO, READ, 1))
    assert "pid 4242), on node, " in printed(verdict(), point(block.IO, READ, 1, elsewhere))
    assert "checkout, on node-2, " in printed(verdict(), verdict(owner=Owner(elsewhere)))


def test_a_verdict_has_its_date_only_in_a_long_recording():
    def dates(hours):
        opened = verdict(incident_id="1", incident_state="opened", time_ns=NOW - hours * 3600 * SECOND)
        closed = verdict(level="ok", incident_id="1", incident_state="closed")
        return re.findall(r"2027-01-\d\d(?= \d\d:)", printed(opened, closed))

    assert dates(11) == []
    assert len(set(dates(48))) == 2


def test_verdicts_come_first_and_the_worst_leads():
    given = verdict("b")
    text = printed(point(block.IO, READ, 1), verdict("a", "ok"), given, verdict("c", "warning"), verdict("d"))
    assert text.startswith("otel-lens: 1 warning, 2 cautions\n")
    assert entries(text) == ["c", "b", "d", "a"]
    assert f"\n  {given.summary}\n  Next: {given.next_step}\n" in text
    assert text.rindex("Next:") < text.index("Disks")


def test_a_cause_stands_before_its_effect():
    chain = (
        verdict("effect", "warning", caused_by="cause"),
        verdict("cause", caused_by="root"),
        verdict("root"),
    )
    assert entries(printed(verdict("aside"), *chain)) == ["root", "cause", "effect", "aside"]
    assert entries(printed(verdict("a", caused_by="b"), verdict("b", caused_by="a"))) == ["b", "a"]


def test_an_incident_is_one_entry_at_its_worst():
    life = [
        verdict(
            level=level,
            summary=f"It {state}.",
            incident_id="i",
            incident_state=state,
            time_ns=NOW + n * SECOND,
        )
        for n, (level, state) in enumerate([("caution", "opened"), ("warning", "raised"), ("ok", "closed")])
    ]
    text = printed(*life)
    assert (re.findall(r"It \w+", text), text.count("WARNING")) == (["It raised"], 1)
    assert re.search(r"closed at \d\d:\d\d:02", text)
    assert "closed" not in printed(*life[:2])


def test_a_repeated_verdict_is_counted():
    text = printed(*[verdict("time_budget", "ok")] * 1200)
    assert (entries(text), "1,200 times" in text) == (["time_budget"], True)


def waits(text):
    return re.findall(r"\d\d:\d\d:\d\d,? ?(.*)\n  Waiting for (\S+)\.", text)


def test_waits_merge_only_with_the_same_culprit_and_the_costliest_leads():
    text = printed(
        wait_verdict(":5432", 0.45, 0), *(wait_verdict(":9000", 0.3, n, at=n) for n in range(1, 13))
    )
    assert waits(text) == [("12 times, 3.6 s in all", ":9000"), ("", ":5432")]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_wait_in_nested_spans_costs_its_time_once(order):
    steps = [wait_verdict(":80", 0.25, 1, at=n / 2) for n in range(40)]
    whole = wait_verdict(":80", 10.0, 1, duration=20.0)
    text = printed(*order([*steps, whole, wait_verdict(":80", 2.0, 2), wait_verdict(":5432", 15.0, 3)]))
    assert waits(text) == [("", ":5432"), ("2 times, 12 s in all", ":80")]


def test_a_crowd_of_cheap_culprits_hides_no_costly_one(monkeypatch):
    monkeypatch.setattr(verdict_groups, "KEPT_PER_LEVEL", 30)
    crowd = [wait_verdict(f":{40_000 + n}", 0.1, n) for n in range(200)]
    text = printed(*crowd[:100], wait_verdict(":5432", 3.0, 999), *crowd[100:])
    assert waits(text)[0] == ("", ":5432") and "And 181 more." in text


def test_a_flood_of_verdicts_hides_no_warning(monkeypatch):
    monkeypatch.setattr(verdict_groups, "KEPT_PER_LEVEL", 30)
    text = printed(*(verdict(incident_id=str(n)) for n in range(100)), verdict("late", "warning"))
    assert (entries(text)[0], len(entries(text))) == ("late", 20)
    assert text.startswith("otel-lens: 1 warning, 100 cautions\n") and "And 81 more." in text


def test_the_tables():
    failed = READ | {common.ERROR_TYPE: "EIO"}
    found = rows(
        printed(
            point(block.IO, READ, 3 * 2**20),
            point(block.DURATION, READ, tally(count=1000).totals),
            point(block.DURATION, failed, tally(count=2).totals),
            point(tcp.CONNECT_DURATION, REFUSED, tally(count=7, each_ns=40_000).totals),
            point(tcp.RETRANSMITS, {tcp.PEER_ADDRESS: "2001:db8::1", tcp.PEER_PORT: 443}, 12),
            point(tcp.RETRANSMITS, {common.OVERFLOW: True}, 5),
            point(common.DROPPED, {common.PROBE: "tcp", common.DROP_REASON: "ring_full"}, 3, AGENT),
        )
    )
    assert ["checkout", "nvme0n1", "3 MiB", "-", "1,002", "2", "2.5 ms", "3 ms"] in found
    assert ["checkout", "10.2.0.7:6379", "7", "7 ECONNREFUSED", "40 µs", "-"] in found
    assert ["checkout", "[2001:db8::1]:443", "-", "-", "-", "12"] in found
    assert ["(others)", "-", "-", "-", "5"] in found
    assert found[-1] == ["tcp", "ring_full", "3"]


def test_only_the_top_rows_are_shown_and_few_are_kept(monkeypatch):
    points = [point(tcp.RETRANSMITS, REFUSED | {tcp.PEER_PORT: port}, port) for port in range(1, 31)]
    text = printed(*points)
    assert re.findall(r":(\d+) ", text) == [str(port) for port in range(30, 22, -1)]
    assert text.endswith("and 22 more\n")
    monkeypatch.setattr(tables, "KEPT_ROWS", 28)
    assert ["(others)", "-", "-", "-", "59"] in rows(printed(*points))


@pytest.mark.parametrize("to", [io.StringIO, Terminal])
def test_outside_text_stays_text(to):
    name = "[red]\x1b]0;x\a\n:zap:"
    owner = Owner(workload(name), 1)
    text = printed(
        verdict(name, summary=name, next_step=name, owner=owner),
        point(block.IO, READ, 1, owner.workload),
        to=to,
    )
    assert text.count(r"[red]\x1b]0;x\x07\n:zap:") == 5
    assert "\x1b]" not in text


def test_a_terminal_gets_colour_and_whole_text_within_its_width(monkeypatch):
    wide = workload("a-long-name-for-a-deployment-7d9f8b6c5d-x2x9q")
    peer = REFUSED | {tcp.PEER_ADDRESS: "2001:db8:1234:5678:9abc:def0:1234:5678"}
    records = (
        verdict(owner=Owner(wide, 1, "python3")),
        point(tcp.CONNECT_DURATION, peer, tally().totals, wide),
    )
    coloured = printed(*records, to=Terminal)
    assert "33mCAUTION" in coloured
    text = re.sub(r"\x1b\[[\d;]*m", "", coloured)
    assert max(map(len, text.splitlines())) <= 80
    assert verdict().summary in " ".join(text.split())
    assert "23 ECONNREFUSED" in text
    monkeypatch.setenv("NO_COLOR", "1")
    assert "33m" not in printed(*records, to=Terminal)
    assert "\x1b" not in printed(*records)


def test_a_narrow_terminal_cuts_no_figure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    text = printed(point(tcp.CONNECT_DURATION, REFUSED, tally().totals), to=Terminal)
    assert ["checkout", "10.2.0.7:6379", "23", "23 ECONNREFUSED", "3 ms", "-"] in rows(text)


def test_an_ascii_stream_gets_escapes():
    report, file = Report(), io.TextIOWrapper(io.BytesIO(), "ascii")
    report.add(verdict(summary="It took 5 µs."))
    report.print(file)
    assert rb"It took 5 \xb5s." in file.buffer.getvalue()
