"""`--lang`, as a user gives it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from lab import lens

REFUSED = """
import socket
with socket.socket() as unheard:
    unheard.bind(("127.0.0.1", 0))
    for _ in range(7):
        with socket.socket() as client:
            client.connect_ex(unheard.getsockname())
"""


@pytest.mark.system
@pytest.mark.parametrize(
    ("lang", "other", "words", "others"),
    [
        ("ja", "en", "7 件失敗しました", "7 connections from"),
        ("en", "ja", "7 connections from", "7 件失敗しました"),
    ],
    ids=["ja", "en"],
)
def test_a_run_speaks_one_language_and_its_recording_either(tmp_path, lang, other, words, others):
    recording = lens.run(tmp_path, [sys.executable, "-c", REFUSED], "--probes", "tcp", "--lang", lang)
    (exported,) = recording.alarms()
    assert words in exported["summary"]
    for report in recording.result.stderr, lens.call("report", recording.path, "--lang", lang).stdout:
        assert exported["summary"] in report and exported["next_step"] in report
        assert ("TCP の接続先" if lang == "ja" else "TCP peers") in report
    translated = lens.call("report", recording.path, env={"OTEL_LENS_LANG": other}).stdout
    assert others in translated and words not in translated


def test_the_first_format_opens_with_its_stored_text():
    result = lens.call("report", Path(__file__).parents[1] / "export/format_1.jsonl", "--lang", "ja")
    assert result.stdout.startswith("otel-lens: 注意 1 件\n")
    assert "nothing listens there (ECONNREFUSED).\n  対処：Check that the service" in result.stdout


def test_an_unknown_language_is_refused_with_the_known_ones():
    result = lens.call("explain", "--lang", "fr")
    assert result.returncode and re.search("en.*ja", result.stderr)


@pytest.mark.parametrize(("lang", "read"), [("en", False), ("ja", True)])
def test_a_catalogue_is_read_only_when_asked_for(lang, read):
    code = f"""
import sys
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
from otel_lens.report import Report
import otel_lens.verdicts
Report("{lang}").print(sys.stdout)
"""
    assert (".toml" in subprocess.check_output([sys.executable, "-c", code], text=True)) == read
