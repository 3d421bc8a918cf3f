"""The agent outlives an exception in any of its parts, and names that a neighbour has chosen."""

import contextlib
import os
import subprocess
import threading

import pytest
from lab import cgroups, lens
from lab.watching import python

from otel_lens import config
from otel_lens.agent import Agent
from otel_lens.jobs import Accounts
from otel_lens.model import Verdict
from otel_lens.model import guard as guards
from otel_lens.sensor.catalog import PROBES
from otel_lens.sensor.scope import Targets
from otel_lens.workload import identify, procfs

pytestmark = pytest.mark.usefixtures("netns")

KNOCK = python("import socket; [socket.socket().connect_ex(('127.0.0.1', 1)) for _ in range(23)]")


def fail(*_, **__):
    raise ZeroDivisionError("a secret of some workload")


def knock(agent):
    with agent.sensor.scope.launching():
        subprocess.run(KNOCK, check=True)


@contextlib.contextmanager
def agent_of(cgroup, output, probes, listener=None):
    settings = {**config.load(None, {}, {"process.arguments": True}, {}), "probes": probes, "output": output}
    agent = Agent(settings, Targets(cgroups=(cgroup,)), network=False, listener=listener)
    try:
        yield agent
    finally:
        agent.finish()


def test_failing_parts_are_counted_shown_and_turned_off_while_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.delenv(guards.FAIL_FAST)
    monkeypatch.setattr(guards, "OFF_AFTER_S", 0)
    monkeypatch.setattr(PROBES["dns"], "start", fail)
    monkeypatch.setattr(PROBES["block"], "collect", fail)
    monkeypatch.setattr(Accounts, "observe", fail)
    heard, output = [], tmp_path / "recording"

    def listen(record):
        heard.append(record) if isinstance(record, Verdict) else fail()

    with (
        cgroups.scratch() as top,
        agent_of(top, output, {"tcp": True, "block": True, "dns": False}, listen) as agent,
    ):
        for _ in range(5):
            knock(agent)
            agent._tick()
    recording, health = lens.Recording(output), agent.vitals.describe()

    assert recording.total("lens.tcp.connect.duration") == 5 * 23
    assert {verdict.kind for verdict in heard} == {"net_connect_fail"}
    off = {"count": 3, "error": "ZeroDivisionError", "off": True}
    assert health["failures"] == {
        "dns probe": {**off, "count": 1},
        "block probe": off,
        "accounting of jobs": off,
        "display of intervals": off,
        "display of points": off,
    }
    states = {name: probe["state"] for name, probe in health["probes"].items() if name != "tcp"}
    assert states == {"block": "off", "dns": "off"} and "secret" not in str(health)
    assert (
        recording.total("lens.agent.dropped", {"lens.probe": "block", "lens.drop.reason": "probe_failed"})
        == 3
    )
    assert recording.total("lens.agent.probe.status", {"lens.probe": "block", "lens.probe.state": "off"}) == 1
    assert (
        recording.total("lens.agent.probe.status", {"lens.probe": "agent", "lens.probe.state": "limited"})
        == 1
    )


def test_a_record_that_its_probe_cannot_handle_costs_no_other(tmp_path, monkeypatch):
    monkeypatch.delenv(guards.FAIL_FAST)
    monkeypatch.setattr("otel_lens.signals.tcp.probe._describe", fail)
    monkeypatch.setattr(PROBES["process"], "_keep", fail)
    output = tmp_path / "recording"
    with cgroups.scratch() as top, agent_of(top, output, {"tcp": True, "process": True}) as agent:
        knock(agent)
        looked = threading.Event()
        agent.sensor.shared.discovery.later(0, fail, os.getpid())
        agent.sensor.shared.discovery.later(0, lambda _: looked.set(), os.getpid())
        assert looked.wait(60)
    recording = lens.Recording(output)
    assert recording.total("lens.tcp.connect.duration", {"error.type": "ECONNREFUSED"}) == 23
    assert recording.total("lens.agent.dropped", {"lens.drop.reason": "record_malformed"}) == 23
    assert agent.vitals.describe()["failures"].keys() == {
        "tcp probe",
        "process probe",
        "discovery of libraries",
    }


@pytest.mark.parametrize("name", [b"a\rb", b"a\r0::", b"a:b c\x0b\x0c\x1c\xc2\x85\xe2\x80\xa8", b"\xff\xfe"])
def test_a_neighbours_names_are_read_whole(name):
    program = "open('/proc/self/comm', 'w').write('\\rTgid: 1'); print(flush=True); input()"
    with cgroups.scratch("") as top:
        command = cgroups.inside(top / os.fsdecode(name), python(program))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
            neighbour.stdout.readline()
            paths, process = procfs.cgroups_of(neighbour.pid), procfs.process_of(neighbour.pid)
            neighbour.communicate(b"\n")
    workload = identify({"": paths[""]}, "python", None)
    assert workload.resource["process.linux.cgroup"].endswith(f"/{top.name}/{name.decode(errors='replace')}")
    assert process == neighbour.pid
