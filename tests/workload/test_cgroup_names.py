import csv
import random
from dataclasses import replace
from pathlib import Path

import pytest

from otel_lens.workload.cgroup_names import parse

# The expected values, in the file and below, are model-labelled.
with (Path(__file__).parent.parent / "data/cgroup_paths.tsv").open() as table:
    ROWS = list(csv.DictReader(table, delimiter="\t"))
FIELDS = ("container_id", "pod_uid", "slurm_job", "systemd_unit", "vm_name")
SAMPLE = [(row["path"], {key: row[key] for key in FIELDS if row[key] != "-"}) for row in ROWS]

ID, OTHER = "ab12" * 16, "cd34" * 16
UID = "7f12330c-4021-4aab-b197-0919d241eeac"
POD = f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice"
CONTAINER, IN_POD = {"container_id": ID}, {"container_id": ID, "pod_uid": UID}
MORE = [
    (f"/default/{ID}", CONTAINER),
    (f"/system.slice/nerdctl-{ID}.scope", CONTAINER),
    (f"/system.slice/web.service/libpod-payload-{ID}", CONTAINER),
    (f"/system.slice/system.slice:docker:{ID}", CONTAINER),
    (f"/libpod_parent/{OTHER}/libpod-{ID}", CONTAINER),
    (f"/libpod_parent/{OTHER}/conmon", {}),
    (f"/docker/{OTHER}/docker/{ID}", CONTAINER),
    (f"/docker/{ID[:-1]}", {}),
    (f"/system.slice/run-{ID}.scope", {}),
    (f"/kubepods/pod{UID}/crio-{ID}", IN_POD),
    (f"{POD}/crio-{ID}.scope/container", IN_POD),
    (f"{POD}/crio-conmon-{ID}.scope", {"pod_uid": UID}),
    (f"{POD}/crio-{OTHER}.scope/docker/{ID}", IN_POD),
    ("/kubepods/podcast", {}),
    ("/lxc/101/ns/init.scope", {"container_id": "101"}),
    ("/lxc.payload/web/init.scope", {"container_id": "web"}),
    ("/lxc.monitor/web", {}),
    (r"/machine.slice/machine-lxc\x2d4711\x2dweb.scope", {"container_id": "web"}),
    ("/machine/lxc-4711-web.libvirt-lxc", {"container_id": "web"}),
    ("/machine.slice/systemd-nspawn@web.service/payload/system.slice/a.service", {"container_id": "web"}),
    (r"/machine.slice/machine-my\x2dweb.scope/payload", {"container_id": "my-web"}),
    (r"/machine.slice/machine-my\x2dweb.scope/supervisor", {}),
    ("/slurm_node7/uid_0/job_12/step_batch/task_0", {"slurm_job": "12"}),
    ("/system.slice/node7_slurmstepd.scope/job_12/step_0/slurm", {"slurm_job": "12"}),
    (f"/slurm/uid_0/job_12/step_0/libpod-{ID}", {**CONTAINER, "slurm_job": "12"}),
    (f"/docker/{ID}/slurm/uid_0/job_12", {**CONTAINER, "slurm_job": "12"}),
    ("/ci/job_12", {}),
    (r"/machine.slice/machine-qemu\x2d3\x2ddb\x2d2\x2da.scope/libvirt/vcpu0", {"vm_name": "db-2-a"}),
    (r"/machine.slice/machine-qemu\x2dvm1.scope", {"vm_name": "vm1"}),
    (r"/machine.slice/machine-qemu\x2dalice\x2d3\x2dvm1.scope", {"vm_name": "vm1"}),
    (r"/machine.slice/machine-qemu\x2dembed\x2d0a1b2c3d\x2d3\x2dvm1.scope", {"vm_name": "vm1"}),
    (r"/machine.slice/machine-qemu\x2dcaf\xc3\xa9.scope", {"vm_name": "café"}),
    ("/machine/vm1.libvirt-qemu/vcpu1", {"vm_name": "vm1"}),
    ("/system.slice/214.scope", {}),
    (r"/system.slice/system-a.slice/a@b\x2dc.service", {"systemd_unit": r"a@b\x2dc.service"}),
    ("/system.slice/_cpu.service", {"systemd_unit": "cpu.service"}),
    ("/user.slice/user-1.slice/user@1.service", {}),
    ("/user.slice/user-1.slice/user@1.service/app.slice/app-editor-7.scope", {}),
]


def names(path):
    found = parse(path)
    return {key: getattr(found, key) for key in FIELDS if getattr(found, key)}


@pytest.mark.parametrize(("path", "expected"), SAMPLE + MORE)
def test_a_spelling_under_any_prefix_and_with_child_groups(path, expected):
    for prefix in ("", "/a", "/../..", "/ci/job_7/x.slice", "/user.slice/user-0.slice/session-1.scope"):
        for child in ("", "/", "/workers", "/a/b"):
            assert names(prefix + path + child) == expected


@pytest.mark.parametrize(("path", "expected"), [row for row in SAMPLE if row[1]])
def test_the_inner_name_wins_beneath_a_service_or_a_container(path, expected):
    assert names("/system.slice/runner.service" + path) == expected
    inside = {key: value for key, value in expected.items() if key != "systemd_unit"}
    assert names(f"/docker/{OTHER}{path}") == {"container_id": OTHER, **inside}


@pytest.mark.parametrize("path", [path for path, _ in SAMPLE + MORE if parse(path).name])
def test_child_groups_are_cut_off(path):
    assert parse(path + "/a/b") == parse(path)
    assert replace(parse(path), slurm_step=None) == replace(parse(parse(path).path), slurm_step=None)


@pytest.mark.parametrize(
    ("path", "step", "uid"),
    [
        ("/slurm/uid_4417/job_12/step_batch/task_0", "batch", 4417),
        ("/slurm/uid_0/job_12", None, 0),
        ("/system.slice/slurmstepd.scope/job_12/step_extern/user/task_special", "extern", None),
        ("/system.slice/slurmstepd.scope/job_12/step_99/slurm", "99", None),
        ("/system.slice/slurmstepd.scope/job_12/step_3+1/user/task_0", "3+1", None),
        ("/system.slice/slurmstepd.scope/job_12/step_100/user/task_0", "100+", None),
        ("/system.slice/slurmstepd.scope/job_12/other/step_1", None, None),
        (f"/slurm/uid_5/job_12/step_0/libpod-{ID}", "0", 5),
        ("/slurm/uid_5/job_12/step_0/uid_6/job_13/step_1", "0", 5),
    ],
)
def test_a_jobs_step_and_user(path, step, uid):
    found = parse(path)
    assert (found.slurm_job, found.slurm_step, found.slurm_uid) == ("12", step, uid)
    assert found.slurm_path == path[: path.index("job_12")] + "job_12"


def test_a_job_without_a_number_is_still_one_workload():
    job = "/system.slice/slurmstepd.scope/s7M2QHTB4XC900"
    found = parse(job + "/step_0/user/task_0")
    assert (found.path, found.name, found.slurm_job) == (job, "slurm-job-s7M2QHTB4XC900", None)
    assert (found.slurm_sluid, found.slurm_step) == ("s7M2QHTB4XC900", "0")


def test_garbage_never_raises_and_yields_only_valid_text():
    chance = random.Random(23)
    groups = [group for path, _ in SAMPLE + MORE for group in path.split("/")]
    noise = [
        "/",
        "-",
        ".",
        ":",
        "\\x",
        "\\xff",
        "\\x2f",
        "\\x00",
        "\n",
        "\x1b",
        "\udcff",
        "é",
        "٣",
        "0" * 300,
    ]
    named = 0
    for _ in range(3000):
        path = "/" + "/".join(chance.choices(groups, k=chance.randrange(8)))
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(path) + 1)
            path = path[:at] + chance.choice(noise) + path[at + chance.randrange(3) :]
        found = parse(path)
        assert path.startswith(found.path)
        for value in names(path).values():
            assert b"/" not in value.encode() and "\0" not in value
        assert not found.systemd_unit or len(names(path)) == 1
        assert not found.slurm_job or (found.slurm_job.isascii() and found.slurm_job.isdigit())
        named += bool(found.name)
    assert 300 < named < 2700
