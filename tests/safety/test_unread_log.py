"""Nobody reads stderr: the agent goes on collecting, and stops when it is told to."""

import fcntl
import logging
import os
import signal
import subprocess

import pytest
from lab import cgroups, lens
from lab.backends import eventually
from lab.watching import python

from otel_lens.health import log

KNOCK = python("import socket; [socket.socket().connect_ex(('127.0.0.1', 1)) for _ in range(100)]")


@pytest.fixture
def pipe():
    """Its reading file and its writing descriptor. It holds one page."""
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, os.sysconf("SC_PAGE_SIZE"))
    with open(reading, "rb") as reader:
        yield reader, writing
    os.close(writing)


def fill(writing):
    os.write(writing, b"#" * (os.sysconf("SC_PAGE_SIZE") - 1) + b"\n")


def say(handler, message, error=None):
    handler.handle(logging.makeLogRecord({"msg": message, "exc_info": error and (type(error), error, None)}))


@pytest.mark.usefixtures("netns")
def test_collection_and_sigterm_work_while_stderr_is_full(tmp_path, pipe):
    output = tmp_path / "recording"
    fill(pipe[1])
    with cgroups.scratch() as top:
        command = [lens.COMMAND, "agent", "--probes=tcp", "--cgroup", top, "--output", output]
        with subprocess.Popen(command, stderr=pipe[1]) as agent:
            try:
                eventually(lambda: output.exists() and output.stat().st_size, bool)  # it has ticked
                subprocess.run(cgroups.inside(top, KNOCK), check=True)
                agent.send_signal(signal.SIGTERM)
                assert agent.wait(60) == 0
            finally:
                agent.kill()
    recording = lens.Recording(output)
    assert recording.total("lens.tcp.connect.duration") == 100
    assert [verdict["kind"] for verdict in recording.alarms()] == ["net_connect_fail"]


@pytest.mark.parametrize("blocking", [True, False])
def test_what_cannot_wait_is_dropped_counted_and_owned_up_to(pipe, monkeypatch, blocking):
    monkeypatch.setattr(log, "MOST_WAITING_BYTES", 10 * len("otel-lens: 00\n"))
    reader, writing = pipe
    fill(writing)
    os.set_blocking(writing, blocking)
    handler = log.Handler(writing, "utf-8")
    for number in range(33):
        say(handler, f"{number:02}")
    assert (handler.take_dropped(), handler.take_dropped()) == (23, 0)
    assert [reader.readline().decode() for _ in range(12)][1:] == [
        *(f"otel-lens: {number:02}\n" for number in range(10)),
        "otel-lens: 23 messages were dropped, as stderr was not read.\n",
    ]
    say(handler, "again")
    assert reader.readline() == b"otel-lens: again\n"


def test_a_workloads_text_in_an_exception_cannot_steer_a_terminal_or_pass_for_a_message(pipe):
    say(log.Handler(pipe[1], "ascii"), "é\n", ValueError("\x1b[2J\notel-lens: ready"))
    assert [pipe[0].readline() for _ in range(3)] == [
        b"otel-lens: \\xe9\\n\n",
        b"  ValueError: \\x1b[2J\n",
        b"  otel-lens: ready\n",
    ]
