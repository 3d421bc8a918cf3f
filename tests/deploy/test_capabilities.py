"""The systemd unit's user and capabilities for real, and what is lost without each."""

import os
import shutil
import subprocess

import pytest
from lab import compile, cuda, lens, tenant
from lab.hosts import findings
from lab.users import CAPABILITIES, CHECKOUT, directive

from otel_lens import context
from otel_lens.sensor.catalog import PROBES


def test_the_unit_grants_what_the_manual_says_and_no_more():
    assert set(directive("CapabilityBoundingSet")) == CAPABILITIES
    rows = (row.split("|") for row in (CHECKOUT / "docs/deployment.md").read_text().splitlines())
    assert {row[1].strip(" `") for row in rows if row[2:3] == [" Yes "]} == CAPABILITIES


def test_every_default_probe_sees_another_users_process(users):
    nvml = {"LD_LIBRARY_PATH": str(users.folder), "LENS_TEST_GPUS": str(users.folder / "gpus")}
    shutil.copy(compile.library("libnvidia-ml.so.1", "libnvml.c"), users.folder)
    (users.folder / "gpus.count").write_text("1")
    with (
        tenant.running(users) as app,
        lens.agent(users.folder, "--pid", app.pid, prefix=users.agent(), env=nvml) as recording,
    ):
        tenant.wait_for(
            users.folder / "agent.jsonl",
            lambda so_far: tenant.correlated(so_far, app.requests()) >= tenant.UNDER_ITS_SPANS,
        )
    (ready,) = (line for line in recording.result.stderr.splitlines() if "ready" in line)
    assert [name for name, probe in PROBES.items() if probe.default and name not in ready] == []
    for metric in ("cpu.time", "memory.major_faults", "process.execs", "cuda.calls", "block.io"):
        assert recording.total(f"lens.{metric}"), metric
    assert recording.total("hw.gpu.memory.limit")
    assert any(span.attributes.get("lens.time.sleep") for span in recording.spans("time budget"))
    assert not all(span.attributes.get("lens.time.partial") for span in recording.spans("time budget"))


@pytest.mark.parametrize("taken", ["CAP_BPF", "CAP_PERFMON"])
def test_without_these_nothing_loads(users, taken):
    found = findings(users.agent(CAPABILITIES - {taken}))
    assert found["privileges"]["status"] == "failed"
    assert taken in found["privileges"]["remedy"]


@pytest.mark.parametrize("taken", ["CAP_SYS_PTRACE", "CAP_DAC_READ_SEARCH"])
def test_without_these_events_are_seen_but_not_another_users_spans_or_libraries(users, taken):
    prefix = users.agent(CAPABILITIES - {taken})
    with tenant.running(users) as app:
        found = findings(prefix, "--probes=tcp", "--pid", str(app.pid))
        with lens.agent(users.folder, "--probes=tcp,cuda", "--pid", app.pid, prefix=prefix) as recording:
            tenant.wait_for(users.folder / "agent.jsonl", lambda so_far: so_far.spans("tcp connect")[9:])
    assert (found["privileges"]["status"], found["privileges"]["remedy"]) == ("limited", f"Give it {taken}")
    assert found[f"process {app.pid}"]["status"] == "failed"
    assert tenant.correlated(recording, app.requests()) == set()
    assert not recording.total("lens.cuda.calls")


def test_without_cap_dac_read_search_an_open_publisher_loses_only_its_span_log(users):
    prefix = users.agent(CAPABILITIES - {"CAP_DAC_READ_SEARCH"})
    with (
        tenant.running(users, {"PYTHONPATH": str(context.FOLDER)}) as app,
        lens.agent(users.folder, "--probes=tcp", "--pid", app.pid, prefix=prefix) as recording,
    ):
        tenant.wait_for(
            users.folder / "agent.jsonl",
            lambda so_far: tenant.correlated(so_far, app.requests()) >= {"tcp connect", "time budget"},
        )
    assert all(span.attributes["lens.time.partial"] for span in recording.spans("time budget"))


@pytest.mark.parametrize("added", [set(), {"CAP_CHECKPOINT_RESTORE"}])
def test_a_library_that_was_replaced_takes_one_more(users, added):
    prefix = users.agent(CAPABILITIES | added)
    with tenant.running(users) as app:
        os.unlink(users.home / "libcuda.so.1")
        with lens.agent(users.folder, "--probes=cuda", "--pid", app.pid, prefix=prefix) as recording:
            if added:
                tenant.wait_for(users.folder / "agent.jsonl", lambda so_far: so_far.spans("cuda memcpy"))
            elif "CAP_CHECKPOINT_RESTORE" not in recording.until_ready:  # another thread says it
                assert "CAP_CHECKPOINT_RESTORE" in recording.result.stderr.readline()
    assert bool(recording.total("lens.cuda.calls")) == bool(added)


def test_two_are_enough_for_ones_own_command_which_inherits_nothing(users):
    script = 'grep ^Cap /proc/self/status; ls /proc/self/fd; exec "$@"'
    output = users.home / "recording"
    result = lens.call(
        *("run", "--output", output, "sh", "-c", script, "sh", *tenant.COMMAND),
        prefix=users.named("alice", {"CAP_BPF", "CAP_PERFMON"}),
        env=cuda.stand_ins(users.home),
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stderr
    *lines, _pid = result.stdout.splitlines()
    held = {name: int(bits, 16) for name, bits in map(str.split, lines[:5]) if name != "CapBnd:"}
    assert held == dict.fromkeys(("CapInh:", "CapPrm:", "CapEff:", "CapAmb:"), 0)
    assert lines[5:] == ["0", "1", "2", "3"]  # the last is ls's own
    seen = tenant.correlated(lens.Recording(output), result.stderr.split())
    assert seen >= tenant.UNDER_ITS_SPANS - {"block read"}


def test_the_agents_capabilities_do_not_help_to_find_the_command(users):
    shutil.copy("/bin/true", users.home)
    assert lens.call("run", "--probes=tcp", users.home / "true", prefix=users.agent()).returncode == 126
