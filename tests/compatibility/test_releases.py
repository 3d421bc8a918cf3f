"""What each release stored or named still works. A folder is never edited once its release is out.

A release adds one, with `python tests/compatibility/test_releases.py` as root.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import pytest
from lab import lens, netns

from otel_lens import __version__, config, semconv
from otel_lens.cli import main
from otel_lens.export.recording import read
from otel_lens.model import Interval, Totals, Verdict
from otel_lens.verdicts.wording import reworded

HERE = Path(__file__).parent
RELEASES = sorted(folder for folder in HERE.iterdir() if folder.name[0].isdigit())
OVERRIDE = """
[[overrides]]
workload = ["backup", "batch-*"]
device = "sd*"
verdicts.disk_slow.caution = "80ms"

[[overrides]]
peer = "10.2.0.0/16"
verdicts.net_connect_fail.enabled = false
"""
WORKLOAD = """
import os, socket, tempfile
with tempfile.TemporaryFile(dir="/var/tmp", buffering=0) as file:
    for _ in range(23):
        socket.socket().connect_ex(("127.0.0.1", 1))
        file.write(bytes(4096))
        os.fsync(file.fileno())
"""

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def public_names():
    for name, command in main.commands.items():
        yield from (f"option {name} {flag}" for one in command.params for flag in one.opts if flag[0] == "-")
    yield from (f"probe {name}" for name in config.PROBES)
    yield from (f"span {name}" for name in semconv.SPANS)
    yield from (f"verdict {name}" for name in semconv.VERDICT_KINDS)
    yield from (f"attribute {one.key} {one.type}" for one in semconv.ATTRIBUTES.values())
    yield from (f"metric {one.name} {one.instrument} {one.unit}" for one in semconv.METRICS.values())


def test_its_names_are_still_there(release):
    assert set((release / "names.txt").read_text().splitlines()) - set(public_names()) == set()


def test_its_config_file_loads(release):
    settings = config.load(release / "config.toml", {}, {}, {})
    assert settings["verdicts.disk_slow.caution"] == 10_000_000
    assert settings["overrides"][0].settings == {"verdicts.disk_slow.caution": 80_000_000}
    assert settings["overrides"][1].where["peer"].matches(["10.2.3.4"])


def test_its_recording_is_read_whole(release):
    stored, records = lens.Recording(release / "recording.jsonl"), list(read(release / "recording.jsonl"))
    verdicts = [record for record in records if isinstance(record, Verdict)]
    assert [verdict.summary for verdict in verdicts] == [verdict["summary"] for verdict in stored.verdicts]
    assert verdicts and all(reworded(verdict, "ja").summary != verdict.summary for verdict in verdicts)
    assert sum(isinstance(record, Interval) for record in records) == len(stored.all_spans) - len(verdicts)

    sums = Counter()
    for point in (record for record in records if not isinstance(record, Interval | Verdict)):
        if point.metric.instrument in ("counter", "histogram"):
            sums[point.metric.name] += point.value.count if isinstance(point.value, Totals) else point.value
    assert sums.keys() >= {"lens.block.io", "lens.file.io", "lens.tcp.connect.duration"}
    assert sums == pytest.approx({name: stored.total(name) for name in sums})


@pytest.mark.parametrize("lang", ["en", "ja"])
def test_its_recording_gives_a_report_and_a_page(release, lang, tmp_path):
    page = tmp_path / "page.html"
    report = lens.call("report", release / "recording.jsonl", "--lang", lang, "--html", page, check=True)
    assert "net_connect_fail" in report.stdout and "net_connect_fail" in page.read_text()


def test_its_recording_is_called_incomplete_only_when_it_is(release, tmp_path):
    lines, cut = (release / "recording.jsonl").read_bytes().splitlines(True), tmp_path / "cut"
    for kept in range(1, len(lines) + 1):
        cut.write_bytes(b"".join(lines[:kept]))
        list(read(cut, on_gap=(gaps := []).append))
        assert [gap.kind for gap in gaps] == ["cut"] * (kept < len(lines))


if __name__ == "__main__":
    (folder := HERE / __version__).mkdir()
    (folder / "names.txt").write_text("".join(f"{name}\n" for name in sorted(public_names())))
    keys = (f"{key} = {json.dumps(setting.default)}\n" for key, setting in config.SETTINGS.items())
    (folder / "config.toml").write_text("".join(keys) + OVERRIDE)
    with netns.entered():
        options = ["--probes=+file", "--output", folder / "recording.jsonl"]
        command = [lens.COMMAND, "run", *options, "--", "/usr/bin/python3", "-I", "-S", "-c", WORKLOAD]
        subprocess.run(command, cwd="/", env={"OTEL_SERVICE_NAME": "example"}, check=True)
