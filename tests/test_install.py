"""Installed outside the checkout, it runs its demo."""

import subprocess
import sys
from pathlib import Path

import pytest
from lab import netns

CHECKOUT = Path(__file__).parents[1]
KINDS = ("disk_slow", "disk_error", "net_connect_slow", "net_connect_fail", "net_retrans")


@pytest.mark.system
def test_nothing_compiled_is_committed():
    tracked = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True).split()
    assert "src/otel_lens/bpf/block.bpf.c" in tracked
    assert [name for name in tracked if name.endswith((".o", ".so"))] == []


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_pip_install(tmp_path, source):
    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
        subprocess.run(build, cwd=CHECKOUT, check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", package], check=True)

    with netns.entered():
        demo = [tmp_path / "venv/bin/otel-lens", "demo"]
        report = subprocess.run(demo, cwd="/", env={}, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [kind for kind in KINDS if kind not in report] == []
