import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from lab import cgroups, lens, memory
from lab.cpu import facts, judged, load, pinned, running, waited

from otel_lens.export.metrics import IDLE_NS, Metrics
from otel_lens.model import Batch, Workload
from otel_lens.semconv.vm import UP
from otel_lens.signals.vm import probe
from otel_lens.signals.vm.facts import VmEnd

PROBES = "vm"
QEMU = ("qemu-system-x86_64", "-nodefaults", "-display", "none")
EMPTY = ("-S", "-machine", "none")
NAMED = ("-name", "guest=web,debug-threads=on")


@contextlib.contextmanager
def qemu(start, folder, *options, wrap=list):
    """A QEMU that has finished starting. `process.ask` sends it a QMP command."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(folder / "qmp"))
        server.listen()
        command = wrap([*QEMU, "-qmp", f"unix:{path}", *options])
        with running(command, start, cwd=folder) as process, server.accept()[0] as connection:
            os.unlink(path)
            lines = connection.makefile("rb")

            def ask(command):
                connection.sendall(json.dumps({"execute": command}).encode())
                lines.readline()

            lines.readline()
            ask("qmp_capabilities")
            process.ask = ask
            yield process


def until_down(watch):
    seen = judged(watch, lambda seen: facts(seen, VmEnd))
    (seen.down,) = (verdict for verdict in seen.verdicts if verdict.kind == "vm_down")
    return seen


def ups(seen):
    return [(reading.workload.name, reading.value) for reading in seen.readings if reading.metric is UP]


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [("SIGTERM", 0, "killed"), ("SIGKILL", 137, "killed"), ("SIGSEGV", 139, "crash")],
)
def test_a_signal_gives_the_cause_and_the_sender(watch, tmp_path, sent, status, cause):
    with qemu(watch.start, tmp_path, *EMPTY, *NAMED) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.Signals[sent])
        down = until_down(watch).down
    assert [down.evidence[key] for key in ("cause", "signal", "exit_code")] == [cause, sent, status]
    assert down.evidence["sender"] == f"{Path('/proc/self/comm').read_text().strip()} (pid {os.getpid()})"
    assert (down.level, down.caused_by) == ("warning", "crash" if cause == "crash" else None)
    assert down.owner.workload.resource["lens.vm.name"] == down.culprit[0] == "web"


def test_a_shutdown_is_no_alarm_and_its_series_expire(watch, tmp_path):
    metrics = Metrics(Workload("agent", "agent", {}))

    def exported(batch):
        metrics.add_batch(batch)
        return {
            point.metric.name for point in metrics.collect(batch.end_ns)[1] if point.workload.name == "web"
        }

    with qemu(watch.start, tmp_path, *EMPTY, *NAMED) as process:
        seen = watch.read()
        assert ups(seen) == [("web", 1)] and {"lens.vm.up", "lens.process.execs"} <= exported(seen)
        process.ask("quit")
        seen = until_down(watch)
    assert (seen.down.evidence["cause"], seen.down.level, ups(seen)[-1]) == ("shutdown", "ok", ("web", 0))
    exported(seen)
    later = watch.read()
    assert "lens.vm.up" not in exported(later) and not ups(later)
    exported(Batch(later.end_ns + IDLE_NS, IDLE_NS + 1))
    assert not exported(Batch(later.end_ns + 2 * IDLE_NS, 1)) and not watch.probe("vm")._machines


@pytest.mark.system
def test_a_vm_that_ran_before_the_agent_is_named(tmp_path):
    with (
        qemu(subprocess.Popen, tmp_path, *EMPTY, *NAMED) as process,
        lens.agent(tmp_path, "--probes", "vm", "--pid", process.pid) as recording,
    ):
        process.kill()
        process.wait()
    (down,) = recording.alarms()
    assert (down["kind"], down["span"].resource["lens.vm.name"]) == ("vm_down", "web")
    assert f"vm_down (warning): {down['summary']}" in recording.result.stderr


def test_a_daemon_is_one_vm(watch, tmp_path):
    with qemu(watch.start, tmp_path, *EMPTY, *NAMED, "-daemonize") as launcher:
        try:
            assert launcher.wait() == 0
            seen = watch.read()
        finally:
            launcher.ask("quit")
        assert not facts(seen, VmEnd) and ups(seen) == [("web", 1)]
        assert until_down(watch).down.owner.pid != launcher.pid


def test_the_cgroup_names_a_vm_that_has_no_name(watch, tmp_path):
    with cgroups.scratch() as top:
        scope = top / "machine-qemu\\x2d3\\x2ddb.scope"
        with qemu(
            watch.start, tmp_path, *EMPTY, wrap=lambda command: cgroups.inside(scope, command)
        ) as process:
            process.terminate()
            assert until_down(watch).down.owner.workload.resource["lens.vm.name"] == "db"


def test_a_vm_that_cannot_start_is_down_and_a_question_is_no_vm(watch, tmp_path):
    watch.start([*QEMU, *EMPTY, *NAMED, "-device", "no-such-device"]).wait()
    down = until_down(watch).down
    assert (down.case, down.evidence["exit_code"], down.caused_by) == ("failed", 1, None)

    assert not facts(watch([QEMU[0], "--version"]), VmEnd)
    with qemu(watch.start, tmp_path, *EMPTY) as process:
        process.terminate()
        process.wait()
    assert not facts(watch.read(), VmEnd)


@pytest.mark.system
def test_a_hostile_name_stays_short_and_plain(tmp_path):
    name = os.fsdecode(b"\x1b[2J{vm}\xff\n" + b"x" * 3000)
    command = [*QEMU, *EMPTY, "-name", name, "-device", "no-such-device"]
    recording = lens.run(tmp_path, command, "--probes", "vm", status=1)
    (down,) = (verdict for verdict in recording.verdicts if verdict["kind"] == "vm_down")
    shown = down["span"].resource["lens.vm.name"]
    assert shown == "\\x1b[2J{vm}\ufffd\\n".ljust(probe.LONGEST_NAME, "x") and shown in down["summary"]


def test_names_past_the_limit_are_counted_and_their_vms_still_watched(watch, monkeypatch):
    monkeypatch.setattr(probe, "MOST_NAMES", 0)
    watch.start([*QEMU, *EMPTY, "-name", "one-too-many", "-device", "no-such-device"]).wait()
    seen = until_down(watch)
    assert seen.down.culprit == (QEMU[0],) and "names_full" in {drop.reason for drop in seen.drops}


def test_one_cgroup_cannot_take_every_name():
    names = probe.GuestNames()
    assert sum(names.admit(f"mine-{n}", "greedy") for n in range(600)) == 375
    assert names.admit("mine-0", "greedy")
    assert sum(names.admit(f"theirs-{n}", f"tenant-{n}") for n in range(600)) == 125


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("web", "web"),
        ("web,process=qemu:web", "web"),
        ("debug-threads=on,guest=a,,b=c", "a,b=c"),
        ("process=x", ""),
        ("", ""),
    ],
)
def test_spellings_of_a_name(value, name):
    assert probe.guest_name(["-m", "1G", "-name", value, "-name"]) == name


def test_a_vm_waits_behind_a_neighbour_and_not_alone(watch, tmp_path):
    firmware = tmp_path / "spin.rom"
    firmware.write_bytes(b"\xeb\xfe" * 32768)  # jumps to itself
    options = ("-machine", "isapc", "-accel", "tcg", "-m", "4", "-bios", firmware, *NAMED)
    with qemu(watch.start, tmp_path, *options, wrap=pinned) as process:
        assert "vm_cpu_wait" not in judged(watch, lambda seen: seen.duration_ns >= 2e9).alarms
        with running(pinned(load("spin", 4, name="hog"))) as hog:
            seen = judged(watch, waited(3))
        process.kill()
        down = until_down(watch).down
    verdict = seen.alarms["vm_cpu_wait"]
    assert verdict.owner.workload.name == "web" and verdict.culprit[0].endswith(f"pid {hog.pid})")
    assert "cpu_wait" not in seen.alarms
    assert down.evidence["cpu_wait"] >= 3 and "waiting for a CPU" in down.summary


@pytest.mark.guest("6.12")
def test_a_vm_at_its_cgroups_limit_is_down_for_that(watch, tmp_path):
    with (
        memory.limited(512 * memory.MIB) as folder,
        qemu(watch.start, tmp_path, *EMPTY, *NAMED, wrap=lambda command: cgroups.inside(folder, command)),
    ):
        (folder / "memory.max").write_text("4096")
        down = until_down(watch).down
    assert (down.evidence["cause"], down.caused_by, down.culprit) == ("cgroup_oom", "oom_kill", ("web",))
