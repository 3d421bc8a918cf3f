"""A library on a mount that has stopped answering holds up nobody else, nor the agent's exit."""

import contextlib
import signal
import subprocess
import sys

import pytest
from lab import cuda, filesystems, holdings
from lab.watching import Watcher

from otel_lens.health.vitals import Vitals
from otel_lens.semconv.cuda import CALL
from otel_lens.workload import held_file, identify

pytestmark = pytest.mark.system

#: Opening needs the file system, and mapping does not.
MAPS_WHEN_TOLD = """
    import ctypes, os
    libc = ctypes.CDLL(None)
    library = os.open(sys.argv[1], os.O_RDONLY)
    print(flush=True), input()
    libc.mmap(None, 4096, 5, 2, library, None)
    print(flush=True), sys.stdin.read()
"""
SYNCS = "d = Driver(*sys.argv[1:]); print(flush=True); input(); d.sync(); print(flush=True); sys.stdin.read()"


@pytest.fixture
def mount():
    """The driver's path, and a context manager that hangs its mount.

    That daemon takes a request and then waits for another, stopped one. So not even SIGKILL frees a caller.
    """
    with filesystems.fuse() as lower, filesystems.fuse_over(lower) as upper:
        cuda.stand_ins(lower)
        yield upper / "libcuda.so.1", lambda: filesystems.stopped(lower)


def test_others_are_found_and_the_stall_is_reported(mount, tmp_path, monkeypatch, caplog):
    path, hung = mount
    monkeypatch.setattr(held_file, "PATIENCE_S", 0.1)
    monkeypatch.setattr("otel_lens.sensor.libraries._STALLED_LOOK_S", 0.1)
    with contextlib.closing(Watcher({"probes": "cuda"})) as watch, contextlib.ExitStack() as running:
        discovery, libraries = watch.sensor.shared.discovery, watch.probe("cuda").libraries
        vitals = Vitals(watch.sensor, identify({}, "otel-lens", None), heartbeat=False)
        victims = [
            running.enter_context(cuda.running(watch, cuda.python(MAPS_WHEN_TOLD, path))) for _ in range(3)
        ]
        with hung():
            discovery.stall_s = 0.3
            for victim in victims:
                cuda.tell(victim)
            seen = watch.until(lambda seen: seen.drops)
            discovery.stall_s = 600
            with cuda.running(watch, cuda.python(SYNCS), env=cuda.stand_ins(tmp_path)) as healthy:
                watch.until(lambda _: libraries.users() == {healthy.pid})
                cuda.tell(healthy)
                assert watch.read().total(CALL).count == 1
            assert [(drop.probe, drop.reason, drop.count) for drop in seen.drops] == [
                ("agent", "discovery_stalled", 1)
            ]
            assert vitals.describe()["agent"]["discovery_stalls"] == 1
            assert f"Looking into process {victims[0].pid} has stalled" in caplog.text
        watch.until(lambda _: libraries.users() == {victim.pid for victim in victims})
        watch.until(lambda _: not vitals.describe()["agent"]["discovery_stalls"])


@pytest.mark.parametrize("attached", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_the_agent_exits_while_the_mount_hangs(mount, tmp_path, attached):
    path, hung = mount
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(cuda.python(MAPS_WHEN_TOLD, path), **pipes) as victim,
        contextlib.ExitStack() as held,
    ):
        victim.stdout.readline()
        if not attached:
            held.enter_context(hung())
        cuda.tell(victim)
        options = ["--pid", str(victim.pid), "--probes", "cuda", "--output", tmp_path / "recording"]
        agent = subprocess.Popen(
            [sys.executable, "-m", "otel_lens", "agent", *options], stderr=subprocess.PIPE
        )
        held.callback(agent.kill)
        for line in agent.stderr:
            if b"ready" in line:
                break
        while attached and str(path) not in holdings.files(agent.pid):
            with pytest.raises(subprocess.TimeoutExpired):
                agent.wait(0.1)
        if attached:
            held.enter_context(hung())
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(0.5)
        agent.send_signal(signal.SIGTERM)
        agent.communicate(timeout=60)
        assert agent.returncode == 0
