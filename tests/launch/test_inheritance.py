"""What the starter of `run` hands over reaches the command, and is the command's alone."""

import os
import select
import shutil
import subprocess
import sys

import pytest
from lab import lens

pytestmark = pytest.mark.usefixtures("netns")
RUN = [lens.COMMAND, "run", "--probes=tcp", "--"]


def test_the_far_ends_see_the_command_close_its_pipes():
    done, holder = os.pipe()
    script = f"exec <&-; exec >&-; read <&{done}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [done], "bufsize": 0}
    with subprocess.Popen([*RUN, "bash", "-c", script], **pipes) as run, open(holder), open(done):
        assert select.select([run.stdout], [], [], 30)[0] and run.stdout.read() == b""
        with pytest.raises(BrokenPipeError):
            run.stdin.write(b"x")
        assert run.poll() is None


def test_a_service_gets_its_sockets_and_ignores_sigpipe(tmp_path):
    (systemd := tmp_path / "systemd").symlink_to(shutil.which("perl"))
    manager = (
        "$SIG{PIPE} = 'IGNORE'; fork and exit !wait; @ENV{LISTEN_PID, WATCHDOG_PID} = ($$, 1); exec @ARGV"
    )
    service = "kill -PIPE $$; echo $((LISTEN_PID == $$)) $WATCHDOG_PID"
    assert subprocess.check_output([systemd, "-e", manager, *RUN, "sh", "-c", service]) == b"1 1\n"


def test_the_commands_modules_do_not_hide_those_of_run(tmp_path):
    for name in "click", "queue":
        (tmp_path / f"{name}.py").write_text("print('its own')")
    command = [*RUN, sys.executable, "-c", "import click"]
    assert subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}) == b"its own\n"


def test_an_ignored_sigpipe_passes_through_sudo(tmp_path):
    (sudo := tmp_path / "sudo").symlink_to(shutil.which("perl"))
    command = [sudo, "-e", "fork or exec @ARGV; wait", *RUN, "sh", "-c", "kill -PIPE $$; echo alive"]
    assert subprocess.check_output(["sh", "-c", 'trap "" PIPE; "$@"; :', "sh", *command]) == b"alive\n"
