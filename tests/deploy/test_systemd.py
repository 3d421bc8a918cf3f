"""The unit, under systemd's own checks and under systemd itself."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lab import tenant
from lab.users import IDS, UNIT, directive


@pytest.mark.extended
def test_systemd_finds_no_fault_in_the_unit_or_its_drop_in(tmp_path):
    shutil.copy(UNIT, tmp_path)
    (drop_ins := tmp_path / f"{UNIT.name}.d").mkdir()
    shutil.copy(UNIT.with_name("sys-admin.conf"), drop_ins)
    installed = f'mount -t tmpfs none /opt && ln -s {sys.prefix} /opt/otel-lens && exec "$@"'
    verify = ["unshare", "--mount", "sh", "-c", installed, "sh", "systemd-analyze", "verify"]
    result = subprocess.run([*verify, tmp_path / UNIT.name], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.extended
def test_systemd_rates_its_exposure_as_low():
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=30", UNIT], check=True)


def test_it_is_restarted_after_a_signal_that_systemd_calls_clean():
    """As SIGHUP is, which ends an agent that has only just begun."""
    assert directive("Restart") == ["always"]


@pytest.mark.extended
def test_sysusers_makes_the_units_user(tmp_path):
    (tmp_path / "etc").mkdir()
    subprocess.run(["systemd-sysusers", "--root", tmp_path, UNIT.with_name("sysusers.conf")], check=True)
    assert (tmp_path / "etc/passwd").read_text().split(":")[:1] == directive("User")


def until(condition, log):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline and not re.search("Traceback|Failed with result", log.read_text())
        time.sleep(0.3)


@pytest.mark.guest("6.12")
def test_under_systemd_it_watches_the_host_reloads_and_stops(users):
    """systemd is the first process of a pid namespace, and the application is started in there too."""
    units, log, config = Path("/run/units"), Path("/run/otel-lens.log"), Path("/etc/otel-lens/config.toml")
    recording = Path("/var/lib/otel-lens/recording")
    for folder in (units / f"{UNIT.name}.d", config.parent):
        folder.mkdir(parents=True)
    shutil.copy(UNIT, units)
    for target in ("sysinit", "basic"):
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    # There is no journal, and this Python may lie in root's home.
    overrides = f"[Service]\nStandardOutput=append:{log}\nProtectHome=read-only\nRestart=no\n"
    if sys.prefix.startswith(("/tmp/", "/var/tmp/")):
        overrides += "PrivateTmp=no\n"
    (units / f"{UNIT.name}.d/test.conf").write_text(overrides)
    Path("/opt/otel-lens").symlink_to(sys.prefix)
    config.write_text(f"output = {json.dumps(str(recording))}\n")
    variables = ("container=test", f"SYSTEMD_UNIT_PATH={units}", "SYSTEMD_GENERATOR_PATH=/nonexistent")
    apart = ("unshare", "--pid", "--cgroup", "--fork", "--mount-proc", "--kill-child")
    systemd = ("env", *variables, "/lib/systemd/systemd", f"--unit={UNIT.name}", "--log-target=console")
    Path("/dev/console").unlink()
    Path("/dev/console").symlink_to(log)
    log.touch()
    with subprocess.Popen([*users.root, *apart, *systemd]) as outer:
        try:
            until(lambda: "ready" in log.read_text(), log)
            first = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
            inside = ["nsenter", "--target", first, "--pid", "--mount"]

            def systemctl(*arguments):
                return subprocess.check_output([*inside, "systemctl", *arguments, UNIT.name], text=True)

            users.alice = [*inside, *users.alice[len(users.root) :]]
            with tenant.running(users) as app:
                tenant.wait_for(
                    recording, lambda seen: tenant.correlated(seen, app.requests()) >= tenant.UNDER_ITS_SPANS
                )
            assert recording.stat().st_uid == IDS["otel-lens"]
            systemctl("reload")
            until(lambda: "reloaded" in log.read_text(), log)
            systemctl("stop")
            assert systemctl("show", "--value", "--property=Result") == "success\n"
            assert "is off" not in log.read_text()
        finally:
            outer.kill()
            print(log.read_text())
