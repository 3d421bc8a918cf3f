"""What `top` shows of a given stream of records, at a given second and size."""

import re

import pytest
from export import samples
from export.samples import NOW, SECOND
from rich.cells import cell_len

from otel_lens.lang import translator
from otel_lens.model import LensError, Owner
from otel_lens.model.records import Point
from otel_lens.report.catalog import workloads_panel
from otel_lens.report.top.board import KEPT_ROWS, KEPT_VERDICTS, Board
from otel_lens.report.top.layout import Layout, Watching
from otel_lens.semconv import agent, block, common, cpu, tcp


def tell(board, second, metric, value, name="shop", attributes=samples.READ, lasted=1):
    end = NOW + second * SECOND
    board.add(Point(metric, samples.workload(name), attributes, end - lasted * SECOND, end, value), second)


def shown(board, now, width=120, height=40, lang="en", in_full=False, failures=None):
    board.forget(now)
    layout = Layout(board, Watching("node", ["block"], failures or {}), translator(lang))
    frame = layout.frame(now, [], width, height, in_full)
    return "\n".join("".join(piece.text for piece in line) for line in frame.heading + frame.body)


def incident(number, state="opened", level="caution", **fields):
    return samples.verdict(level=level, incident_id=str(number), incident_state=state, **fields)


def test_a_sparkline_runs_up_to_the_mean_of_the_last_ten_seconds():
    board = Board()
    for second, share in enumerate([1, 0, 0.125, 0.25, 0.5, 0.75, 0.875, 0.5], 21):
        if share:
            tell(board, second, cpu.TIME, share)
    assert re.search("  shop +█ ▁▂▄▆▇▄ +40%", shown(board, 28))


def test_a_late_tick_is_spread_over_the_seconds_that_it_covers():
    board = Board()
    tell(board, 5, cpu.TIME, 5.0, lasted=5)
    assert re.search("  shop +█████ +100%", shown(board, 5))


def test_a_burst_of_failures_stays_for_a_minute_and_then_the_row_goes():
    board = Board()
    tell(board, 1, tcp.CONNECT_DURATION, samples.tally(count=23).totals, attributes=samples.REFUSED)
    assert re.search(r"10\.2\.0\.7:6379 +- +23 ", shown(board, 50))
    assert "No activity" in shown(board, 63)


def test_an_incident_that_has_been_open_for_days_has_its_date():
    board = Board()
    board.add(incident(1), 1)
    assert "2027-01-" not in shown(board, 1)
    tell(board, 200_000, cpu.TIME, 1)
    assert "2027-01-" in shown(board, 200_000)


def test_an_incident_is_first_until_it_closes_and_is_then_a_note_for_a_minute():
    board = Board()
    board.add(incident(1), 1)
    board.add(incident(1, "raised", "warning", summary="Worse."), 5)
    assert re.match(
        r"otel-lens: 1 warning +node\n\nWARNING  net_connect_fail.*\n  Worse.\n  Next: ", shown(board, 900)
    )
    board.add(incident(1, "closed", "ok", summary="It is over."), 901)
    assert re.search("no open problems.*It is over", shown(board, 950), re.DOTALL)
    assert "net_connect_fail" not in shown(board, 963)


def test_many_verdicts_leave_room_for_tables_until_all_are_asked_for():
    board = Board()
    tell(board, 1, cpu.TIME, 0.5)
    for number in range(5):
        board.add(incident(number), 1)
    brief = shown(board, 1, 80, 23)
    assert (brief.count("CAUTION"), brief.count("Next: ")) == (5, 1)
    assert "  shop " in "".join(brief.splitlines()[:23])
    assert shown(board, 1, 80, 23, in_full=True).count("Next: ") == 5


def test_probes_that_are_off_and_drops_are_in_the_heading_and_explained_below():
    board = Board()
    for second in 1, 2:
        tell(
            board,
            second,
            common.DROPPED,
            600,
            attributes={common.PROBE: "tcp", common.DROP_REASON: "ring_full"},
        )
    text = shown(board, 200, failures={"dns": LensError("There are no uprobes", "Use another kernel")})
    assert text.splitlines()[1] == "Probes off: dns   Dropped: 1,200"
    assert "! The dns probe is off. There are no uprobes. Use another kernel." in text
    assert "! Dropped by tcp: 1,200 (ring_full)" in text


def test_a_limited_probe_is_named_until_its_limit_goes():
    board = Board()
    status = {common.PROBE: "gpu", agent.STATE: "limited", agent.REASON: "NVML is not installed"}
    tell(board, 1, agent.PROBE_STATUS, 1, attributes=status)
    assert "The gpu probe is limited. NVML is not installed" in shown(board, 1)
    tell(board, 2, agent.PROBE_STATUS, 0, attributes=status)
    assert "limited" not in shown(board, 2)


@pytest.mark.parametrize("lang", ["en", "ja"])
@pytest.mark.parametrize("width", [40, 41, 60, 80, 133, 250])
def test_columns_line_up_and_nothing_passes_the_edge(lang, width):
    board = Board()
    for name in "shop", "学習ジョブ" * 9, "x" * 200, "\x1b[2J":
        tell(board, 1, cpu.TIME, 0.5, name)
        tell(board, 1, block.IO, 1023 * 2**20, name)
        board.add(incident(name, owner=Owner(samples.workload(name))), 1)
    text = shown(board, 1, width, lang=lang)
    assert max(map(cell_len, text.splitlines())) <= width and "\x1b" not in text
    (table,) = [part.splitlines() for part in text.split("\n\n") if "50%" in part]
    assert len(table) == 5 and len(set(map(cell_len, table))) == 1


def test_a_crowd_is_bounded_and_the_troubled_then_the_busiest_come_first():
    board = Board()
    for number in range(3 * KEPT_ROWS):
        tell(board, 1, cpu.TIME, 0.9 if number == 700 else 0.0001, f"w{number}")
        board.add(samples.verdict(level="ok", owner=Owner(samples.workload(f"w{number}"))), 1)
    board.add(incident(1, owner=Owner(samples.workload("w5"))), 1)
    assert (
        len(board.rows[workloads_panel()]) == KEPT_ROWS + 1
        and len(board.verdict_groups()) <= KEPT_VERDICTS + 1
    )
    assert re.search(r"\n! w5 .*\n  w700 .*\n  \(others\) .*and 9\d\d more", shown(board, 1), re.DOTALL)


def test_waits_are_told_apart_by_culprit_and_ranked_by_the_last_minutes_cost():
    board = Board()
    for second in range(12):
        board.add(samples.wait_verdict(":9000", 0.3, second, at=second), second)
    board.add(samples.wait_verdict(":5432", 0.45, 99, at=20), 20)
    assert re.search("12 times, 3.6 s in all\n  Waiting for :9000.*:5432", shown(board, 20), re.DOTALL)
    assert re.findall(r"times|Waiting for :\d+", shown(board, 71)) == [
        "Waiting for :5432",
        "Waiting for :9000",
    ]
