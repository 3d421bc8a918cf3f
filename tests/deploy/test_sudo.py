"""Under the real sudo, the command and the output files are the invoking user's."""

import os
import shutil
import subprocess

import pytest
from lab import cuda, lens, tenant
from lab.users import ALICES_TEAM, IDS

from otel_lens import context

ALICE = IDS["alice"]
RUN = ("run", "--probes=tcp")


def sudo(users, *arguments, variables=(), **options):
    return lens.call(*arguments, prefix=[*users.alice, "sudo", *variables], cwd=users.folder, **options)


def test_the_command_is_the_invokers_and_so_are_the_output_files(users):
    script = "cat /proc/self/status; env | sed 's/=/: /'; echo Descriptors: $(ls /proc/self/fd)"
    result = sudo(users, "run", "--output=alice/recording", "--html=alice/page", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    has = {
        name: value.split() for name, _, value in (line.partition(":") for line in result.stdout.splitlines())
    }
    assert has["Uid"] == has["Gid"] == [str(ALICE)] * 4
    assert has["Groups"] == [str(ALICE), str(ALICES_TEAM)]
    assert [int(*has[f"Cap{which}"], 16) for which in ("Inh", "Prm", "Eff", "Amb")] == [0] * 4
    assert has["HOME"] + has["USER"] + has["LOGNAME"] == [str(users.home), "alice", "alice"]
    assert "SUDO_UID" not in has
    assert has["Descriptors"] == ["0", "1", "2", "3"]  # the last is ls's own
    for made in ((users.home / name).stat() for name in ("recording", "page")):
        assert (made.st_uid, made.st_gid, made.st_mode & 0o777) == (ALICE, ALICE, 0o600)
    assert lens.call("report", users.home / "recording", prefix=users.alice).returncode == 0


def test_as_root_keeps_both_roots(users):
    assert sudo(users, *RUN, "--as-root", "--output=recording", "id", "-u").stdout == "0\n"
    assert (users.folder / "recording").stat().st_uid == 0


def test_report_writes_in_roots_folder_only_with_as_root(users):
    (users.folder / "roots").mkdir()
    assert sudo(users, *RUN, "--output=recording", "true").returncode == 0
    assert "--as-root" in sudo(users, "report", "recording", "--html=roots/page").stderr
    assert sudo(users, "report", "recording", "--html=roots/page", "--as-root").returncode == 0
    assert (users.folder / "roots/page").stat().st_uid == 0


def test_the_agents_recording_is_the_invokers(users):
    result = sudo(
        users, "agent", "--probes=tcp", f"--pid={os.getpid()}", "--duration=0.1", "--output=recording"
    )
    assert result.returncode == 0, result.stderr
    assert (users.folder / "recording").stat().st_uid == ALICE


def test_her_python_spans_and_gpu_calls_are_seen(users):
    variables = [
        f"{name}={cuda.stand_ins(users.home)[name]}" for name in ("LD_LIBRARY_PATH", "LENS_TEST_GPUS")
    ]
    result = sudo(
        users, "run", "--output=recording", *tenant.COMMAND, variables=variables, stdin=subprocess.DEVNULL
    )
    seen = tenant.correlated(lens.Recording(users.folder / "recording"), result.stderr.split())
    assert seen >= tenant.UNDER_ITS_SPANS - {"block read"}, result.stderr


@pytest.mark.parametrize("option", ["--output", "--html"])
@pytest.mark.parametrize("path", ["roots/file", "roots/new", "alice/link", "alice/dangling"])
def test_root_writes_nothing_that_she_could_not(users, option, path):
    (roots := users.folder / "roots").mkdir()
    (roots / "file").write_text("precious")
    (roots / "file").chmod(0o664)  # root's group must not count either
    (users.home / "link").symlink_to(roots / "file")
    (users.home / "dangling").symlink_to(roots / "new")
    result = sudo(users, *RUN, option, path, "echo", "started")
    assert (result.returncode, result.stdout) == (125, "")
    assert "as alice, who ran sudo: Permission denied" in result.stderr and "--as-root" in result.stderr
    assert {file.name: file.read_text() for file in roots.iterdir()} == {"file": "precious"}


def test_a_program_that_she_may_not_run_is_not_run(users):
    (script := users.folder / "script").write_text("#!/bin/sh\necho started")
    script.chmod(0o750)
    result = sudo(users, *RUN, script)
    assert (result.returncode, result.stdout) == (126, "")


@pytest.mark.parametrize("uid", ["junk", "-1", "4000000000"])
def test_an_unknown_invoker_is_never_taken_for_root(netns, uid):
    result = lens.call(*RUN, "echo", "started", env={"SUDO_UID": uid})
    assert (result.returncode, result.stdout) == (125, "")
    assert "--as-root" in result.stderr


def test_an_installation_that_she_cannot_read_is_named(users):
    shutil.copytree(context.FOLDER, copy := users.folder / "publisher").chmod(0o700)
    closed = f'mount --bind {copy} {context.FOLDER} && exec "$@"'
    prefix = [*users.root, "sh", "-c", closed, "sh"]
    result = lens.call(*RUN, "true", prefix=prefix, env={"SUDO_UID": str(ALICE)})
    assert result.returncode == 0
    assert f"alice cannot read {context.FOLDER}" in result.stderr
