"""What a user who has been given a cgroup can claim, and how much of the span budget."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from lab import cgroups

from otel_lens.model import Interval, Owner
from otel_lens.semconv.tcp import CONNECT
from otel_lens.sensor.span_budget import SpanBudget
from otel_lens.workload import identify, procfs
from otel_lens.workload.makers import CgroupPath

PROBES = "tcp"

UID, ID, POD = 61002, "1a" * 32, "7f12330c-4021-4aab-b197-0919d241eeac"
AS_USER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
KEYS = ("container.id", "k8s.pod.uid", "lens.slurm.job.id", "lens.systemd.unit", "lens.vm.name")
#: It makes one refused connect, and lives until its input ends.
KNOCK = ["sh", "-c", '"$0" nc 127.0.0.1 1 2>/dev/null </dev/null; echo; read _', shutil.which("busybox")]
HIERARCHIES = sorted({"", "pids"} & cgroups.own_folders().keys())


@pytest.fixture
def identities(watch, netns):
    """Runs a process in a group, and gives its workload as the probes see it and as `/proc` shows it."""

    def run(folder):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with watch.start(cgroups.inside(folder, KNOCK), **options) as process:
            process.stdout.readline()
            from_proc = identify(procfs.cgroups_of(process.pid), "busybox", None)
        (tally,) = watch.read().of(CONNECT)
        return tally.owner.workload, from_proc

    return run


def ids(workload):
    return {key: workload.resource[key] for key in KEYS if key in workload.resource}


def made_by_user(folder):
    subprocess.run([*AS_USER, "mkdir", "-p", folder], check=True)
    return folder


@pytest.mark.portable("5.10")
@pytest.mark.parametrize("hierarchy", HIERARCHIES)
def test_what_a_user_names_bears_their_uid_and_is_no_pod_or_job(identities, hierarchy):
    claims = {
        f"docker-{ID}.scope": {"container.id": f"uid-{UID}:{ID}"},
        f"kubepods/pod{POD}/{ID}": {"container.id": f"uid-{UID}:{ID}"},
        "slurm/uid_0/job_12/step_0": {},
        "postgresql.service": {"lens.systemd.unit": f"uid-{UID}:postgresql.service"},
        "qemu-1-db.libvirt-qemu": {"lens.vm.name": f"uid-{UID}:db"},
    }
    with cgroups.scratch(hierarchy) as top:
        around = ids(identities(top)[0])  # the agent meets the group before it is delegated
        os.chown(top, UID, UID)
        for path, expected in claims.items():
            seen, from_proc = identities(made_by_user(top / path))
            assert ids(seen).items() - around.items() == expected.items()
            assert (seen, seen.tenant) == (from_proc, from_proc.tenant)
            assert seen.tenant.endswith(top.name) or not expected  # else another hierarchy may be used


@pytest.mark.parametrize("hierarchy", HIERARCHIES)
def test_a_container_that_root_made_and_delegated_keeps_its_id_and_its_pod(identities, hierarchy):
    with cgroups.scratch(hierarchy) as top:
        (container := top / f"pod{POD}" / ID).mkdir(parents=True)
        os.chown(container, UID, UID)
        for workload in identities(made_by_user(container / "init.scope")):
            assert ids(workload) == {"container.id": ID, "k8s.pod.uid": POD}
        for workload in identities(made_by_user(container / f"pod{'0' * 32}" / ("2b" * 32))):
            assert ids(workload) == {"container.id": f"uid-{UID}:{'2b' * 32}", "k8s.pod.uid": POD}
            assert workload.tenant.endswith(ID)


def test_a_path_too_deep_to_read_cannot_pass_for_one_at_the_top(identities):
    with cgroups.scratch("") as top:
        os.chown(top, UID, UID)
        seen, _ = identities(made_by_user(top / "a" / f"docker-{ID}.scope" / "/".join("x" * 31)))
    assert seen.resource["process.linux.cgroup"] == f"/.../docker-{ID}.scope"
    assert ids(seen) == {"container.id": f"uid-{UID}:{ID}"}


def test_a_user_gets_one_share_of_spans_however_many_names_and_groups_they_make():
    def spans(cgroup, service, count):
        return [Interval("", Owner(identify({"": cgroup}, "sh", service)), 0, 1, {}) for _ in range(count)]

    offered = spans("/system.slice/db.service", "db", 80)
    for number in range(200):
        offered += spans("/system.slice/names.service", f"name-{number}", 1)
        offered += spans(CgroupPath(f"/given/{number}.service", (0, UID)), "groups", 1)
    kept, dropped = SpanBudget(12).choose(offered, 0)
    names = [span.owner.workload.name.partition("-")[0] for span in kept]
    assert (names.count("db"), names.count("name"), names.count("groups"), len(dropped)) == (40, 40, 40, 360)


#: Prints the ids of processes, as an agent does whose cgroup mount shows only its own container.
FROM_A_CONTAINER = """
import subprocess, sys
from otel_lens.workload import identify, procfs
subprocess.run(["mount", "-t", "cgroup2", "none", sys.argv[1]], check=True)
procfs._INIT = int(sys.argv[2])
for pid in sys.argv[3:]:
    resource = identify(procfs.cgroups_of(pid), "cat", None).resource
    print(resource.get("container.id"), resource.get("k8s.pod.uid"))
"""


@pytest.mark.system
def test_makers_are_known_from_inside_a_cgroup_namespace(tmp_path):
    with cgroups.scratch("") as top, contextlib.ExitStack() as running:
        (delegated := top / "delegated").mkdir()
        os.chown(delegated, UID, UID)
        pids = []
        for folder in (top / f"pod{POD}/{ID}", made_by_user(delegated / f"pod{POD}/{ID}")):
            command = cgroups.inside(folder, ["sh", "-c", "echo; read _"])
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            running.enter_context(process).stdout.readline()
            pids.append(str(process.pid))
        agent = ["unshare", "-Cm", sys.executable, "-c", FROM_A_CONTAINER, tmp_path, str(os.getpid()), *pids]
        said = subprocess.check_output(cgroups.inside(top / "agents/agent", agent), text=True)
    assert said.splitlines() == [f"{ID} {POD}", f"uid-{UID}:{ID} None"]
