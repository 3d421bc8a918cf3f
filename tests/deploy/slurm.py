"""The recipe under a real Slurm. This release's cgroup v2 plugin needs systemd, so test_guests.py names this
file in the cgroup v1 boot."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lab import lens, tenant
from lab.users import CHECKOUT

pytestmark = pytest.mark.guest("6.1")
RECIPE = CHECKOUT / "deploy/slurm"
ONE_NODE = f"""
Include {RECIPE}/slurm.conf
ClusterName=lens
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MessageTimeout=100
StateSaveLocation=/var/tmp/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost CPUs=1
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def cluster(users):
    Path("/etc/slurm").mkdir(exist_ok=True)
    Path("/etc/slurm/slurm.conf").write_text(ONE_NODE)
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # Slurm resolves no name on a host that has only loopback addresses.
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    with contextlib.ExitStack() as daemons:
        for name in ("slurmctld", "slurmd"):
            Path("/var/tmp", name).mkdir()
            daemons.callback(daemons.enter_context(subprocess.Popen([*users.root, name, "-D"])).kill)
        yield


def test_a_job_is_recorded_for_its_owner_alone(users, cluster):
    shutil.rmtree("/var/lib/otel-lens", ignore_errors=True)
    subprocess.run([*users.root, "systemd-tmpfiles", "--create", RECIPE / "tmpfiles.conf"], check=True)
    Path("/opt/otel-lens").symlink_to(sys.prefix)
    script = "--wrap=for n in 1 2 3 4 5 6; do busybox nc 127.0.0.1 1; done; true"
    with lens.agent(users.folder, "--probes=tcp", "--config", RECIPE / "config.toml", prefix=users.agent()):
        submit = [*users.alice, "sbatch", "--parsable", "--wait", script]
        job = subprocess.check_output(submit, cwd=users.home, text=True, timeout=300).strip()
        tenant.wait_for(users.folder / "agent.jsonl", lambda so_far: so_far.spans("slurm job"))
    assert "net_connect_fail" in subprocess.check_output(
        [*users.alice, RECIPE / "job-report", job], text=True
    )
    (recording,) = Path("/var/lib/otel-lens/jobs").glob("*/*")
    stranger = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    assert subprocess.run([*stranger, "cat", recording], capture_output=True).returncode == 1
    assert subprocess.run([*stranger, "ls", recording.parents[1]], capture_output=True).returncode == 2
