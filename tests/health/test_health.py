"""The agent's report on itself: the endpoint, and the metrics."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from lab import cgroups, lens
from lab.backends import eventually
from lab.watching import python
from verdicts.batches import AGENT

from otel_lens import config
from otel_lens.agent import Agent
from otel_lens.health import endpoint
from otel_lens.health.vitals import Vitals
from otel_lens.model import LensError
from otel_lens.semconv.agent import PROBE_STATUS
from otel_lens.sensor.catalog import PROBES
from otel_lens.sensor.scope import Targets
from otel_lens.sensor.sensor import Sensor

pytestmark = pytest.mark.usefixtures("netns")

PORT = 9464
LISTEN = {"OTEL_LENS_HEALTH_LISTEN": str(PORT), "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
CONNECT = python("import socket; [socket.socket().connect_ex(('127.0.0.1', 7001)) for _ in range(23)]")


def ask(path, method="GET", host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, PORT, timeout=60)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


def listening():
    return [line.split()[3] for line in subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()]


def settings(**variables):
    return config.load(None, variables, {}, {})


@pytest.fixture
def cgroup():
    with cgroups.scratch() as folder:
        yield folder


def test_it_reports_each_probes_state_cost_and_drops(tmp_path, cgroup):
    env = {**LISTEN, "OTEL_LENS_HEALTH_PROBE_COST": "true"}
    with lens.agent(tmp_path, "--cgroup", cgroup, "--probes=tcp,block", env=env) as recording:
        assert listening() == [f"127.0.0.1:{PORT}"]
        assert ask("/readyz")[0] == 200
        subprocess.run(cgroups.inside(cgroup, CONNECT), env={"TRACEPARENT": "malformed"}, check=True)
        status, report = eventually(
            lambda: ask("/healthz"),
            lambda answer: (
                (answer[1]["probes"]["tcp"]["cost"] or {"runs": 0})["runs"] >= 23
                and answer[1]["probes"]["context"]["drops"]
            ),
        )
        fields = Path(f"/proc/{recording.result.pid}/stat").read_text().split()

    assert (status, report["status"]) == (200, "ok")
    assert report["probes"]["block"]["state"] == "on"
    cost = report["probes"]["tcp"]["cost"]
    assert cost["runs"] >= 23 and 0 < cost["seconds"] < cost["runs"] * 0.01
    dropped = recording.total("lens.agent.dropped", {"lens.drop.reason": "traceparent_malformed"})
    assert report["probes"]["context"]["drops"] == {"traceparent_malformed": dropped}

    assert recording.total("lens.agent.probe.runs", {"lens.probe": "tcp"}) >= cost["runs"]
    assert recording.total("lens.agent.probe.time", {"lens.probe": "tcp"}) >= cost["seconds"] * 0.999
    assert recording.total("lens.agent.probe.status") == len(report["probes"])
    assert recording.total("lens.agent.heartbeat", {"host.name": socket.gethostname()}) >= 2
    # /proc was read a moment after the report and before the last metrics, and counts in hundredths.
    cpu_seconds = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    assert report["agent"]["cpu_seconds"] - 0.03 <= cpu_seconds <= recording.total("process.cpu.time")
    assert recording.total("process.cpu.time") < cpu_seconds * 1.5
    resident = recording.total("process.memory.usage", {"service.name": "otel-lens"})
    assert resident == pytest.approx(int(fields[23]) * 4096, rel=0.2)


def test_unless_asked_it_does_not_listen(tmp_path, cgroup):
    with lens.agent(
        tmp_path, "--cgroup", cgroup, "--probes=tcp", env={"PYTHONPROFILEIMPORTTIME": "1"}
    ) as recording:
        assert listening() == []
    assert "otel_lens.health.vitals" in recording.result.stderr
    assert "otel_lens.health.endpoint" not in recording.result.stderr


def test_a_run_has_no_heartbeat_and_no_endpoint_and_its_own_metrics_are_no_activity(tmp_path):
    with socket.create_server(("127.0.0.1", PORT)):  # as the host's agent would
        recording = lens.run(
            tmp_path, ["true"], "--probes=tcp", env=LISTEN | {"OTEL_LENS_TIME_BUDGET_ENABLED": "false"}
        )
    assert "nothing was seen" in recording.result.stderr
    assert recording.total("lens.agent.probe.status", {"lens.probe": "tcp"}) == 1
    assert "lens.agent.heartbeat" not in recording.path.read_text()


def test_it_starts_stalls_and_recovers_and_says_why_a_probe_is_off(tmp_path, cgroup, monkeypatch):
    def refuse(_):
        raise LensError("No such hook", "Use another kernel")

    monkeypatch.setattr(PROBES["dns"], "start", refuse)
    served = endpoint.HealthServer("127.0.0.1", PORT)
    assert ask("/healthz") == (200, {"status": "starting"})
    assert ask("/readyz") == (503, {"status": "starting"})

    output = tmp_path / "agent.jsonl"
    chosen = {**settings(), "probes": {"tcp": True, "dns": False}, "output": output}
    watcher = Agent(chosen, Targets(cgroups=(cgroup,)), network=False)
    served.vitals = watcher.vitals
    try:
        watcher.vitals.ticked -= endpoint.STALLED_S  # as if the loop, which never ran, had hung so long ago
        for path in "/healthz", "/readyz":
            status, report = ask(path)
            assert (status, report["status"]) == (503, "stalled")
    finally:
        watcher.finish()  # its last tick
    status, report = ask("/healthz")
    assert status == 200
    off = {
        "state": "off",
        "reason": "No such hook",
        "remedy": "Use another kernel",
        "cost": None,
        "drops": {},
    }
    assert report["probes"]["dns"] == off
    labels = {"lens.probe": "dns", "lens.probe.state": "off", "lens.probe.reason": "No such hook"}
    assert lens.Recording(output).total("lens.agent.probe.status", labels) == 1


def test_a_state_that_a_probe_has_left_goes_to_zero_once(cgroup):
    with contextlib.closing(Sensor(settings(OTEL_LENS_PROBES="block"), Targets(cgroups=(cgroup,)))) as sensor:
        vitals = Vitals(sensor, AGENT.workload, heartbeat=False)

        def states():
            readings = (one for one in vitals.tick(last=True) if one.metric is PROBE_STATUS)
            of_block = (one for one in readings if one.attributes["lens.probe"] == "block")
            return {one.attributes["lens.probe.state"]: one.value for one in of_block}

        assert states() == {"on": 1}
        (block,) = (probe for probe in sensor.probes if probe.name == "block")
        block.blind_spots.append(LensError("A hook is gone", "Reboot"))
        assert states() == {"on": 0, "limited": 1}
        assert states() == {"limited": 1}


def is_dismissed(client):
    client.settimeout(60)
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def test_idle_and_oversized_clients_are_dismissed_and_lock_nobody_out(monkeypatch):
    monkeypatch.setattr(endpoint, "CLIENT_TIMEOUT_S", 3600)
    endpoint.HealthServer("127.0.0.1", PORT)
    with contextlib.ExitStack() as stack:

        def connect(request):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", PORT)))
            client.sendall(request)
            return client

        idle = [connect(b"GET /hea") for _ in range(3 * endpoint.MOST_CLIENTS)]
        assert ask("/healthz")[0] == 200
        assert all(map(is_dismissed, idle[: -endpoint.MOST_CLIENTS]))
        assert is_dismissed(connect(b"GET /" + b"a" * endpoint.MOST_REQUEST_BYTES))
        assert connect(b"\xff\0\n\n").recv(12) == b"HTTP/1.1 404"

        idle[-1].sendall(b"lthz?verbose HTTP/1.0\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
        monkeypatch.setattr(endpoint, "CLIENT_TIMEOUT_S", 0.1)
        assert is_dismissed(connect(b""))
    assert ask("/healthz", "HEAD") == (200, None)
    assert ask("/healthz", "POST")[0] == ask("/")[0] == 404


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9464", "127.0.0.1"),
        ("0.0.0.0:9464", "0.0.0.0"),
        ("localhost:9464", "localhost"),
        ("[::1]:9464", "::1"),
    ],
)
def test_it_listens_where_it_is_told(text, address):
    assert settings(OTEL_LENS_HEALTH_LISTEN=text)["health.listen"] == (address, PORT)
    endpoint.HealthServer(address, PORT)
    assert ask("/healthz", host=address.replace("0.0.0.0", "127.0.0.5"))[0] == 200


@pytest.mark.parametrize("text", ["0", "65536", ":9464", "http://localhost:9464", "::1:9464", "yes"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(LensError, match="It takes a port"):
        settings(OTEL_LENS_HEALTH_LISTEN=text)


def test_a_busy_port_is_named(cgroup):
    with socket.create_server(("127.0.0.1", PORT)):
        result = lens.call("agent", "--cgroup", cgroup, env=LISTEN)
    assert result.returncode == 1
    assert "Address already in use" in result.stderr and "health.listen" in result.stderr


def test_timing_the_probes_names_the_capability_that_it_lacks(cgroup):
    without = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    options = "--cgroup", cgroup, "--probes=tcp", "--duration=1"
    result = lens.call("agent", *options, env={"OTEL_LENS_HEALTH_PROBE_COST": "true"}, prefix=without)
    assert result.returncode == 1
    assert "health.probe_cost" in result.stderr and "CAP_SYS_ADMIN" in result.stderr
