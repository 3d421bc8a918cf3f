"""`otel-lens run` leaves the command alone, and reports on it."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
from lab import lens
from lab.watching import python

pytestmark = pytest.mark.usefixtures("netns")

RUN = ("run", "--probes=tcp")
REFUSALS = "import socket; [socket.socket().connect_ex(('127.0.0.1', 1)) for _ in range(6)]"


def test_streams_descriptors_and_signal_state_are_the_commands_own(tmp_path):
    script = "cat; echo to-stderr >&2; ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status"
    with (tmp_path / "extra").open("w") as extra:
        options = {"input": "typed\n", "pass_fds": [extra.fileno()], "text": True, "capture_output": True}
        alone = subprocess.run(["sh", "-c", script], **options)
        watched = lens.call(*RUN, "sh", "-c", script, **options)

    assert watched.stdout == alone.stdout
    assert watched.stdout.startswith("typed\n")
    assert watched.stderr.startswith("to-stderr\notel-lens: ")


def test_the_locale_is_the_commands_own():
    command = [lens.COMMAND, *RUN, "sh", "-c", 'echo "[$LC_CTYPE]"']
    assert subprocess.check_output(command, env={"PATH": os.defpath}) == b"[]\n"


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"')
    script.chmod(0o755)
    assert lens.call(*RUN, script, "said").stdout == "said\n"


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", 137)])
def test_it_exits_with_the_commands_status(tmp_path, script, status):
    (root,) = lens.run(tmp_path, ["sh", "-c", script], "--probes=tcp", status=status).spans("run sh")
    assert root.attributes["process.exit.code"] == status
    assert ("error.type" in root.attributes) == bool(status)


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_run(program, status):
    result = lens.call(*RUN, "--", program)
    assert result.returncode == status
    (line,) = result.stderr.splitlines()
    assert f"Cannot run `{program}`" in line


def test_on_a_terminal_ctrl_c_arrives_once_and_the_report_is_in_colour():
    program = f"""
        import signal
        {REFUSALS}
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("waiting")
        signal.sigwait([signal.SIGINT])
        print("again:", signal.sigtimedwait([signal.SIGINT], 0.5))
    """
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    variables = {"TERM": "xterm", "PATH": os.environ["PATH"]}
    with subprocess.Popen(
        ["setsid", "-c", lens.COMMAND, *RUN, *python(program)], env=variables, **streams
    ) as run:
        screen = b""
        while b"waiting" not in screen:
            screen += os.read(keyboard, 4096)
        os.write(keyboard, b"\x03")
        while b"ECONNREFUSED" not in screen:
            screen += os.read(keyboard, 4096)
    os.close(keyboard), os.close(terminal)
    assert run.returncode == 0
    assert b"again: None" in screen
    assert b"\x1b[" in screen


def test_the_report_of_the_recording_is_the_runs_own_and_is_plain_in_a_pipe(tmp_path):
    recording = lens.run(tmp_path, python(REFUSALS), "--probes=tcp")
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    report = lens.call("report", recording.path, prefix=powerless).stdout
    assert report == recording.result.stderr
    assert report.index("net_connect_fail") < report.index("TCP peers")
    assert "\x1b" not in report


def test_a_recording_cut_mid_line_is_read_up_to_the_cut(tmp_path):
    path = lens.run(tmp_path, python(REFUSALS), "--probes=tcp").path
    path.write_bytes(path.read_bytes()[:-20])
    result = lens.call("report", path)
    assert result.returncode == 0
    assert "net_connect_fail" in result.stdout
    assert "the recording is incomplete" in result.stdout


def test_every_span_is_inside_the_root_which_is_under_the_callers_span(tmp_path):
    recording = lens.run(
        tmp_path,
        ["env", "-u", "TRACEPARENT", *python(REFUSALS)],
        "--probes=tcp",
        env={"TRACEPARENT": f"00-{'4b' * 16}-{'7c' * 8}-01"},
    )
    (root,) = recording.spans("run env")
    assert (root.trace_id, root.parent_id) == ("4b" * 16, "7c" * 8)
    children = [span for span in recording.all_spans if span is not root]
    assert len(children) == 7
    for span in children:
        assert (span.trace_id, span.parent_id) == (root.trace_id, root.span_id)
        assert root.start <= span.start < span.end <= root.end


def test_a_long_run_is_cut_into_linked_traces(tmp_path):
    many = "import socket; [socket.socket().connect_ex(('127.0.0.1', 1 + n)) for n in range(10_007)]"
    recording = lens.run(tmp_path, python(many), "--probes=tcp")
    first, second = (span for span in recording.all_spans if span.name.startswith("run "))
    assert second.links == [first.span_id]
    assert second.trace_id != first.trace_id
    assert sum(span.parent_id == first.span_id for span in recording.all_spans) == 10_000
    assert len(recording.spans("tcp connect")) == 10_007


@pytest.mark.parametrize(("level", "names"), [("off", set()), ("verdicts", {"run", "verdict"})])
def test_the_lowest_levels_keep_metrics_and_the_report(tmp_path, level, names):
    recording = lens.run(tmp_path, python(REFUSALS), "--probes=tcp", env={"OTEL_LENS_SPANS_LEVEL": level})
    assert {span.name.split()[0] for span in recording.all_spans} == names
    assert recording.total("lens.tcp.connect.duration") == 6
    assert recording.total("lens.verdicts") == 1
    assert "net_connect_fail" in recording.result.stderr


def test_a_hostile_process_name_stays_text_and_loses_nothing(tmp_path):
    program = os.fsencode(tmp_path) + b"/\xff\x1b[2J[red]\n"
    shutil.copy(os.path.realpath(sys.executable), program)
    home = {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    recording = lens.run(tmp_path, [program, "-S", "-c", REFUSALS], "--probes=tcp", env=home)
    spans = recording.spans("tcp connect")
    assert [span.attributes["process.executable.name"] for span in spans] == ["\ufffd\x1b[2J[red]\n"] * 6
    assert "\ufffd\\x1b[2J[red]\\n" in recording.result.stderr
    assert "\x1b" not in recording.result.stderr


@pytest.mark.parametrize("trouble", ["dead backend", "full disk", "2>/dev/full", "2>&-"])
def test_trouble_with_the_output_never_reaches_the_command(trouble):
    command = python(f"{REFUSALS}; print('result'); raise SystemExit(5)")
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"} if trouble == "dead backend" else {}
    options = ["--output=/dev/full"] if trouble == "full disk" else []
    prefix = ["env", "-u", "PYTHONUNBUFFERED", "sh", "-c", f'"$@" {trouble}', "sh"] if ">" in trouble else []
    result = lens.call(*RUN, *options, *command, env=variables, prefix=prefix)
    assert (result.returncode, result.stdout) == (5, "result\n")
    assert "Traceback" not in result.stderr
    assert {"dead backend": "4318", "full disk": "No space left"}.get(trouble, "") in result.stderr
