"""`otel-lens top` in a real terminal, on real events."""

import contextlib
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from lab import cgroups, lens, terminal
from lab.gpus import Gpus, workloads

from otel_lens.report.top.grid import BARS

#: It is refused ten times a second, and writes to a disk of its own, until its input ends.
TROUBLED = """
import mmap, os, select, socket
from otel_lens.demo.disk import scratch_disk
with socket.socket() as closed, scratch_disk() as (disk, _):
    closed.bind(("127.0.0.1", 0))
    print(closed.getsockname()[1], os.path.basename(os.readlink(f"/proc/self/fd/{disk}")), flush=True)
    while not select.select([0], [], [], 0.1)[0]:
        os.pwrite(disk, mmap.mmap(-1, 4096), 0)
        with socket.socket() as client:
            client.connect_ex(closed.getsockname())
"""
#: Other work on the machine must not give verdicts that crowd the screen.
QUIET = {f"OTEL_LENS_VERDICTS_{kind}_ENABLED": "false" for kind in ("CPU_WAIT", "DISK_SLOW", "FAULT_STALL")}
UP = "q quit"


@pytest.fixture
def cgroup(netns):
    with cgroups.scratch() as folder:
        yield folder


def start(shell, cgroup, *options, before=""):
    """The shell says how it ended, and whether the terminal's modes are as they were."""
    command = shlex.join([lens.COMMAND, "top", "--cgroup", str(cgroup), *options])
    shell.enter(
        f'm=$(stty -g); {before} {command}; echo status=$? same=$([ "$m" = "$(stty -g)" ] && echo yes)'
    )


def ended_cleanly(shell):
    text = shell.wait_for(lambda text: re.search(r"^status=\d", text, re.MULTILINE))
    assert "status=0 same=yes" in text and "Traceback" not in text
    assert (shell.state("alternate_on"), shell.state("cursor_flag")) == ("0", "1")
    return text


def pid_of_top(shell):
    pid = shell.state("pane_pid")
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def row(name, *patterns):
    return lambda text: re.search(rf"^[! ] {re.escape(name)} .*{'.*'.join(patterns)}", text, re.MULTILINE)


@contextlib.contextmanager
def running(cgroup, command, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        cgroups.inside(cgroup, command), env={**os.environ, **variables}, **pipes
    ) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_verdicts_then_workloads_gpus_disks_and_peers_wide_and_narrow(cgroup, tmp_path):
    gpus, spark = Gpus(tmp_path), f"[{BARS}]{{2}}"
    with terminal.opened(150, 70, {**gpus.env, **QUIET}) as shell:
        start(shell, cgroup)
        shell.wait_for("no open problems", UP)
        with (
            running(cgroup, [sys.executable, "-c", TROUBLED], OTEL_SERVICE_NAME="shop") as shop,
            running(cgroup, workloads(300, "reserves"), **gpus.env),
        ):
            port, disk = shop.stdout.readline().split()
            wide = shell.wait_for(
                "ss -ltnp",
                row("shop", "%", spark, "iB/s"),
                row("reserves", "15 GiB"),
                row("GPU 0", spark, "15 GiB", "16 GiB", "41 C", "72 W"),
                row(disk, spark, "/s", "iB/s"),
                row(f"127.0.0.1:{port}", spark, "/s"),
            )
            order = ["net_connect_fail", "Next: ", "\nWorkloads", "\nGPUs", "\nDisks", "\nTCP peers"]
            assert sorted(order, key=wide.index) == order
            assert f"! 127.0.0.1:{port}" in wide

            shell.resize(44, 16)
            shell.wait_for("net_connect_fail", "lines", lambda text: "TCP peers" not in text)
            shell.press("End")
            shell.wait_for("Probes on", lambda text: re.match(r"otel-lens: \d", text))
            shell.resize(3, 2)
            shell.wait_for(lambda text: text.startswith("ote\nq"))
            shell.resize(44, 70)
            narrow = shell.wait_for(
                row("shop", f"[{BARS}]", "%"), row("GPU 0", "%"), "TCP peers", "Probes on"
            )
            assert "Power" not in narrow and f":{port}" in narrow
            shell.press("q")
            ended_cleanly(shell)


@pytest.mark.parametrize("way", ["C-c", signal.SIGTERM])
def test_the_terminal_is_given_back(cgroup, way):
    with terminal.opened(80, 24) as shell:
        start(shell, cgroup, "--probes", "tcp")
        shell.wait_for(UP, "No activity")
        assert shell.state("alternate_on") == "1"
        shell.press(way) if isinstance(way, str) else os.kill(pid_of_top(shell), way)
        assert "otel-lens: " not in ended_cleanly(shell)  # as it would say had it tried the default endpoint


def test_it_can_be_suspended_and_ends_with_its_terminal(cgroup):
    with terminal.opened(80, 24) as shell:
        shell.enter(f"{lens.COMMAND} top --cgroup {cgroup} --probes tcp --lang ja")
        shell.wait_for("継続中の問題はありません")
        pid = pid_of_top(shell)
        shell.press("C-z")
        shell.wait_for("Stopped")
        assert shell.state("alternate_on") == "0"
        shell.enter("fg")
        shell.wait_for("q 終了")
        ended = os.pidfd_open(pid)
    with open(ended) as process:
        assert select.select([process], [], [], terminal.PATIENCE_S)[0]


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_a_process_named_as_markup_or_escapes_stays_text(cgroup, tmp_path, locale):
    program = shutil.copy("/bin/sh", tmp_path / "<script>\x1b]2;owned\a\x1b[?1049l")
    shown = r"<script>\x1b]2;owned\x07\x1b[?1049l"
    with terminal.opened(150, 40, QUIET) as shell:
        start(shell, cgroup, "--probes", "cpu,process", before=f"LC_ALL={locale}")
        shell.wait_for(UP)
        script = "sleep 0.05; kill -SEGV $$"  # its CPU time counts from when it next gets a CPU
        subprocess.run(cgroups.inside(cgroup, [program, "-c", script]), cwd=tmp_path)
        text = shell.wait_for(f"crash  {shown}", row(shown, "[_.:=+*#-]" if locale == "C" else f"[{BARS}]"))
        assert text.isascii() == (locale == "C")
        assert "owned" not in shell.state("pane_title") and shell.state("alternate_on") == "1"
        shell.press("q")
        ended_cleanly(shell)


def test_log_lines_wait_below_and_are_printed_at_the_end(cgroup):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{closed.getsockname()[1]}"
        with terminal.opened(200, 30, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{endpoint}"}) as shell:
            start(shell, cgroup, "--probes", "tcp")
            text = shell.wait_for("Messages below", endpoint, UP)
            assert text.startswith("otel-lens: no open problems") and text.count("otel-lens: ") == 1
            shell.press("q")
            assert re.search(rf"^otel-lens: .*{endpoint}", ended_cleanly(shell), re.MULTILINE)


def test_it_leaves_the_daemons_recordings_alone(cgroup, tmp_path):
    (tmp_path / "recording").write_text("the daemon's")
    config = tmp_path / "lens.toml"
    config.write_text(f'output = "{tmp_path}/recording"\nslurm.recordings = "{tmp_path}/absent"\n')
    with terminal.opened(80, 24) as shell:
        start(shell, cgroup, "--probes", "tcp", "--config", str(config))
        shell.wait_for(UP)
        shell.press("q")
        ended_cleanly(shell)
    assert (tmp_path / "recording").read_text() == "the daemon's"


def test_without_a_terminal_it_says_what_to_use():
    result = lens.call("top", "--pid", str(os.getpid()), stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout) == (1, "")
    assert "needs a terminal" in result.stderr and "otel-lens report" in result.stderr


@pytest.mark.parametrize("kind", ["dumb", "no-such-terminal"])
def test_a_terminal_that_it_cannot_draw_on_is_refused(cgroup, kind):
    with terminal.opened(200, 24) as shell:
        start(shell, cgroup, before=f"TERM={kind}")
        shell.wait_for(f"type '{kind}'", "Set TERM=", "status=1 same=yes")
