import os
import pty
import subprocess
import sys
import time

import pytest
from export.samples import OWNER, batch, busy_batch, interval, tally, verdict
from lab import backends, lens

from otel_lens.export.recording import progress, read
from otel_lens.model import Interval, LensError, Verdict
from otel_lens.model.records import Point

SIZE, EACH = 40_000, 23 * 4096


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recording.jsonl"


def record(start, path, ticks=100, verdicts=None, first=0, **options):
    exporter = start(output=path, network=False, metric_interval_s=10, **{"rotate_size": SIZE} | options)
    for tick in range(first, first + ticks):
        exporter.export(busy_batch(tick), (verdicts or {}).get(tick, []))
    exporter.close(60)
    return sorted(path.parent.iterdir(), key=lambda part: -int(part.suffix[1:].replace("jsonl", "0")))


def bytes_and_ticks(*paths):
    """Each tick has one span of a read."""
    records = list(read(*paths))
    size = sum(r.value for r in records if isinstance(r, Point) and r.metric.name == "lens.block.io")
    return size, sum(isinstance(r, Interval) and r.name == "block read" for r in records)


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_each_part_has_its_own_totals_and_they_add_up(start, path, setenv, temporality):
    setenv(OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=temporality)
    parts = record(start, path, keep=99)
    assert len(parts) > 3
    for part in parts:
        size, ticks = bytes_and_ticks(part)
        assert size == ticks * EACH > 0
        assert part.stat().st_mode & 0o777 == 0o600
    assert all(SIZE <= part.stat().st_size < SIZE + 15_000 for part in parts[:-1])
    assert bytes_and_ticks(*parts) == bytes_and_ticks(*reversed(parts)) == (100 * EACH, 100)
    joined = path.with_name("joined")
    joined.write_bytes(b"".join(part.read_bytes() for part in parts))
    assert bytes_and_ticks(joined) == (100 * EACH, 100)


@pytest.mark.parametrize("keep", [0, 2])
def test_only_the_newest_parts_are_kept(start, path, keep):
    parts = record(start, path, keep=keep)
    assert [part.name for part in parts] == [f"{path.name}.{n}" for n in range(keep, 0, -1)] + [path.name]
    times = [r.time_ns for r in read(*parts) if isinstance(r, Point)]
    assert times == sorted(times) and times[-1] >= batch(99).end_ns
    size, ticks = bytes_and_ticks(*parts)
    assert size == ticks * EACH and ticks < 100


def test_an_open_incident_is_in_every_part_until_it_closes(start, path):
    opened = verdict(incident_id="i", incident_state="opened")
    closed = verdict(level="ok", incident_id="i", incident_state="closed")
    parts = record(start, path, verdicts={0: [opened], 50: [closed]}, keep=99)
    told = [[r for r in read(part) if isinstance(r, Verdict)] for part in parts]
    last = told.index([opened, closed])
    assert last > 0 and told[:last] == [[opened]] * last and not any(told[last + 1 :]) and told[-1] == []


def test_a_size_below_one_set_of_totals_still_makes_progress(start, path):
    parts = record(start, path, ticks=20, rotate_size=1, keep=99)
    assert bytes_and_ticks(*parts) == (20 * EACH, 20) and len(parts) < 20


def test_a_rotation_that_fails_loses_nothing(start, path, caplog):
    path.with_name(f"{path.name}.1").mkdir()
    exporter = start(output=path, network=False, rotate_size=SIZE, keep=1)
    for tick in range(50):
        exporter.export(busy_batch(tick), [])
    exporter.close(60)
    assert bytes_and_ticks(path) == (50 * EACH, 50) and len(list(path.parent.iterdir())) == 2
    assert ["Cannot rotate" in message for message in caplog.messages] == [True]


def test_a_restart_keeps_the_recording_that_it_finds(start, path):
    path.touch()
    for ticks in (1, 2, 3):
        parts = record(start, path, ticks=ticks, keep=99)
    assert [bytes_and_ticks(part) for part in parts] == [(n * EACH, n) for n in (1, 2, 3)]
    start(output=path, network=False, rotate_size=SIZE, keep=99).close(60)  # a start that fails
    assert sorted(path.parent.iterdir()) == sorted(parts) and bytes_and_ticks(path) == (3 * EACH, 3)


@pytest.mark.parametrize("rotate_size", [0, 10**9], ids=["run", "agent"])
def test_no_start_deletes_or_overwrites_anything_and_the_file_is_the_new_run_alone(start, path, rotate_size):
    for ticks in range(1, 6):
        parts = record(start, path, ticks=ticks, rotate_size=rotate_size, keep=2)
    assert [bytes_and_ticks(part) for part in parts] == [(n * EACH, n) for n in range(1, 6)]
    assert parts[-1] == path


def test_rotation_deletes_no_file_that_is_not_a_recording(start, path):
    path.write_text("notes")
    assert [part.read_text() for part in record(start, path, keep=0)[:-1]] == ["notes"]


def test_a_run_that_cannot_keep_the_old_recording_does_not_begin(start, path):
    record(start, path, ticks=2)
    path.with_name(f"{path.name}.1").mkdir()
    with pytest.raises(LensError, match=r"cannot be renamed.*jsonl\.1 is in the way"):
        start(output=path, network=False)
    assert bytes_and_ticks(path) == (2 * EACH, 2) and len(list(path.parent.iterdir())) == 2


def test_a_restart_that_cannot_rotate_adds_to_the_recording(start, path, caplog):
    record(start, path, ticks=2)
    path.write_bytes(path.read_bytes().rstrip())
    path.with_name(f"{path.name}.1").mkdir()
    record(start, path, ticks=3, keep=1, first=10)
    assert bytes_and_ticks(path) == (5 * EACH, 5) and "Cannot rotate" in caplog.text


def test_links_are_not_followed_and_the_new_part_is_locked(start, path, tmp_path):
    link, bystander = tmp_path / "link", tmp_path / "bystander"
    link.symlink_to(path)
    bystander.write_text("mine")
    path.with_name(f"{path.name}.1").symlink_to(bystander)
    exporter = start(output=link, network=False, rotate_size=SIZE, keep=1)
    exporter.export(batch(0, intervals=[interval()] * 200), [])
    exporter.export(batch(1), [])
    assert backends.eventually(lambda: not path.with_name(f"{path.name}.1").is_symlink() and path.exists())
    with pytest.raises(LensError, match="Another process is recording"):
        start(output=link, network=False)
    assert (link.is_symlink(), bystander.read_text()) == (True, "mine")


def test_a_retired_workloads_series_are_sent_once_more(start, path):
    exporter = start(output=path, network=False, metric_interval_s=2)
    for tick in range(8):
        exporter.export(batch(tick, tallies=[tally()] * (tick < 3)), [])
        if tick == 2:
            exporter.retire(lambda workload: workload == OWNER.workload)
        if tick == 3:
            assert backends.eventually(lambda: exporter._recording.settled_snapshot == 2)
    exporter.close(60)
    assert bytes_and_ticks(path)[0] == 3 * EACH and path.read_text().count('"lens.block.io"') == 2


@pytest.mark.system
def test_the_daemon_rotates_and_report_reads_the_parts(tmp_path):
    env = {"OTEL_LENS_RECORDING_ROTATE_SIZE": "1B", "OTEL_LENS_RECORDING_KEEP": "999"}
    script = "while read line; do /bin/true; echo; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen(["sh", "-c", script], **pipes) as shell,
        lens.agent(tmp_path, "--probes", "process", "--pid", shell.pid, env=env),
    ):
        for ran in range(1, 601):
            shell.stdin.write(b"\n")
            shell.stdout.readline()
            if ran > 22 and (tmp_path / "agent.jsonl.1").exists():
                break
            time.sleep(0.1)
    report = lens.call("report", *tmp_path.iterdir()).stdout
    assert ["true", str(ran), str(ran)] in [line.split()[:3] for line in report.splitlines()]
    assert len(list(tmp_path.iterdir())) > 1


def test_a_large_recording_shows_progress_on_a_terminal_only(start, path):
    exporter = start(output=path, network=False)
    exporter.export(batch(tallies=[tally()]), [])
    exporter.close(60)

    def on_a_terminal():
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "otel_lens", "report", path]
        env = os.environ | {"TERM": "xterm"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env, text=True) as report:
            os.close(theirs)
            shown = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout
            os.close(ours)
            return report.stdout.read(), shown

    small, nothing = on_a_terminal()
    with path.open("a") as file:
        file.writelines(['{"resourceLogs":["' + "x" * 10**6 + '"]}\n'] * (progress.LARGE_BYTES // 10**6))
    large, bar = on_a_terminal()
    piped = lens.call("report", path)
    assert small == large == piped.stdout and "92 KiB" in small
    assert (nothing, piped.stderr) == (b"", "")
    assert b"16.0/16.0 MB" in bar and bar.rindex(b"\x1b[2K") > bar.rindex(b"MB")


@pytest.mark.parametrize("rotate_size, keep", [(SIZE, 1), (SIZE, 2), (0, 0), (0, 2)])
def test_older_parts_take_no_more_room_than_keep_allows(start, path, monkeypatch, rotate_size, keep):
    monkeypatch.setattr("otel_lens.export.recording.parts.USUAL_SIZE", SIZE)
    for ticks in 30, 30, 30, 1, 1, 1, 1:
        older = record(start, path, ticks=ticks, rotate_size=rotate_size, keep=keep)[:-1]
        assert len(older) <= keep or sum(part.stat().st_size for part in older) <= keep * SIZE
    assert len(older) > keep if keep else not older


def test_the_file_behind_a_descriptor_is_added_to_and_never_renamed(start, path):
    with path.open("ab") as file:
        for tick in range(3):
            exporter = start(output=type(path)(f"/dev/fd/{file.fileno()}"), network=False)
            exporter.export(busy_batch(tick), [])
            exporter.close(60)
    assert (list(path.parent.iterdir()), bytes_and_ticks(path)) == ([path], (3 * EACH, 3))
