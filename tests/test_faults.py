"""Each disk and network verdict on a real fault, and silence on its healthy twin."""

import subprocess
import sys

import pytest
from lab import lens
from lab.watching import python

pytestmark = pytest.mark.usefixtures("netns")

DEMOS = {
    "checkout": "net_connect_fail",
    "gateway": "net_connect_slow",
    "uploader": "net_retrans",
    "database": "disk_slow",
    "archiver": "disk_error",
}


def demo(folder, workload, *twin):
    command = [sys.executable, "-m", "otel_lens.demo", workload, *twin]
    probe = "tcp" if DEMOS[workload].startswith("net") else "block"
    recording = lens.run(folder, command, "--probes", probe, env={"OTEL_SERVICE_NAME": workload})
    recording.events = recording.total("lens.tcp.connect.duration") + recording.total("lens.block.duration")
    return recording


@pytest.mark.parametrize("workload", DEMOS)
def test_a_fault_gets_its_verdict_and_no_other(tmp_path, workload):
    alarms = demo(tmp_path, workload).alarms()
    assert {verdict["kind"] for verdict in alarms} == {DEMOS[workload]}
    assert alarms[0]["span"].resource["service.name"] == workload
    assert alarms[0]["culprit"][0].startswith("127.0.0.1:" if "net" in DEMOS[workload] else "loop")
    assert workload in alarms[0]["summary"]


@pytest.mark.parametrize("workload", DEMOS)
def test_its_healthy_twin_gets_none(tmp_path, workload):
    recording = demo(tmp_path, workload, "healthy")
    assert recording.events
    assert recording.alarms() == []


def test_failures_spread_over_one_ipv6_network_name_the_network(tmp_path):
    subprocess.run(["ip", "-6", "route", "add", "local", "fd00:1:2:3::/64", "dev", "lo"], check=True)
    program = """
        import socket
        for host in range(1, 13):
            assert socket.socket(socket.AF_INET6).connect_ex((f"fd00:1:2:3::{host}", 443)) == 111
    """
    (verdict,) = lens.run(tmp_path, python(program), "--probes=tcp").alarms()
    assert (verdict["kind"], verdict["culprit"]) == ("net_connect_fail", ["fd00:1:2:3::/64"])


@pytest.mark.guest("6.1")
def test_an_injected_medium_error_gives_disk_error(tmp_path):
    subprocess.run(["modprobe", "-a", "sd_mod"], check=True)
    subprocess.run(["modprobe", "scsi_debug", "opts=2"], check=True)  # sector 0x1234 cannot be read
    read = "until [ -b /dev/sda ]; do sleep 0.1; done; "
    read += "dd if=/dev/sda of=/dev/null bs=512 skip=4660 count=1 iflag=direct"
    (verdict,) = lens.run(tmp_path, ["sh", "-c", read], "--probes=block", status=1).alarms()
    assert (verdict["kind"], verdict["level"], verdict["culprit"]) == ("disk_error", "warning", ["sda"])
    assert verdict["evidence.error"] == "ENODATA"
    assert "1 request from dd" in verdict["summary"]
