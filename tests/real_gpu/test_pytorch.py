"""PyTorch on a real GPU, under the real probes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real_gpu


def workload(name, number):
    return [sys.executable, str(Path(__file__).with_name("torch_workloads.py")), name, str(number)]


def test_launches_and_bytes_equal_the_profilers(run):
    """The profiler sees 101 steps, and otel-lens the difference between a run with them and one without."""

    def totals(steps):
        recording = run(workload("counted", steps))
        return {
            "launches": recording.total("lens.cuda.calls", {"lens.cuda.operation": "launch"}),
            **{
                way: recording.total("lens.cuda.memcpy.io", {"lens.cuda.memcpy.direction": way})
                for way in ("host_to_device", "device_to_host")
            },
        }

    without, with_steps = totals(0), totals(101)
    profiled = json.loads(subprocess.check_output(workload("profiled", 101)).splitlines()[-1])
    print(profiled)
    assert profiled["launches"] > 101 and profiled["host_to_device"] == 101 << 20
    assert {name: with_steps[name] - without[name] for name in without} == profiled


@pytest.mark.parametrize(
    ("name", "seconds", "kind", "case", "alarms"),
    [
        ("idle", 17, "gpu_idle", "idle", set()),
        ("pageable_copies", 7, "gpu_transfer_bound", "to_device", {"gpu_transfer_bound"}),
        ("waits_in_item", 14, "gpu_bound", "busy", set()),
        ("waits_in_large_copy", 14, "gpu_bound", "busy", set()),
        ("mixed", 12, "gpu_mixed", "no_workers", set()),
        ("no_workers", 14, "gpu_cpu_bound", "no_workers", {"gpu_starved"}),
        ("workers_compute", 14, "gpu_starved", "workers", {"gpu_starved"}),
        ("workers_wait", 14, "gpu_waiting", "workers_sleep", set()),
        ("too_much", 0, "vram_full", None, {"vram_full"}),
    ],
)
def test_state(run, name, seconds, kind, case, alarms):
    recording = run(workload(name, seconds))
    print(recording.result.stderr)
    assert any(v["kind"] == kind and case in (None, v["case"]) for v in recording.verdicts)
    assert {alarm["kind"] for alarm in recording.alarms()} == alarms


def test_collectives_are_counted(run):
    recording = run(workload("all_reduce", 23), "cuda,nccl")
    assert recording.total("lens.nccl.calls", {"lens.nccl.operation": "all_reduce"}) == 23
    assert recording.total("lens.nccl.io", {"lens.nccl.operation": "all_reduce"}) == 23 * (4 << 20)


def test_the_demo_shows_a_gpu_verdict(run):
    recording = run([sys.executable, "-m", "otel_lens.demo", "trainer"])
    assert [alarm["kind"] for alarm in recording.alarms()] == ["gpu_transfer_bound"]


def test_slowdown(run):
    """The best of two runs each, taken in turns."""
    plain, traced = [], []
    for _ in range(2):
        plain.append(json.loads(subprocess.check_output(workload("timed", 3))))
        recording = run(workload("timed", 3))
        traced.append(json.loads(recording.result.stdout))
    for name in plain[0]:
        before, after = (min(times[name] for times in runs) for runs in (plain, traced))
        print(
            f"{name}: {before * 1000:.2f} ms a step, {after * 1000:.2f} ms traced: {after / before - 1:+.1%}"
        )
    assert recording.total("lens.cuda.calls", {"lens.cuda.operation": "launch"}) > 1000
