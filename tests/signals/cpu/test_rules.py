from dataclasses import replace

import pytest
from verdicts.batches import APP, MS, NEIGHBOUR, Watch, process, steady, totals

from otel_lens.model import Owner, Tally, Workload
from otel_lens.semconv.cpu import WAIT
from otel_lens.signals.cpu.facts import CpuHeld, CpuThrottled, CpuUse, SystemCall, ThreadPool


def second(count, ms, *, ran_ms=400, owner=APP, holders=(NEIGHBOUR,), own=False, system=0.0):
    """A second in which a process waited `count` times, behind each of `holders` alike."""
    waits, system_ns = totals(count, ms), round(ran_ms * MS * system)
    held = (CpuHeld(owner, holder, own, waits.busy_ns // len(holders)) for holder in holders)
    return [Tally(WAIT, owner, {}, waits), CpuUse(owner, ran_ms * MS - system_ns, system_ns), *held]


def workers(processes, threads, cpus, *, system=0.0, affinity=None):
    """A second of always ready threads that share `cpus`."""
    ran_ms = round(1000 * min(cpus / processes, threads))
    seen = []
    for number in range(processes):
        owner = process("app", 100 + number)
        waits = (1000 * threads - ran_ms) // 20
        seen += second(waits, 20, ran_ms=ran_ms, owner=owner, holders=(APP,), own=True, system=system)
        allowed = affinity(number) if affinity else range(cpus)
        seen.append(ThreadPool(owner, "OpenBLAS", "OPENBLAS_NUM_THREADS", threads, frozenset(allowed)))
    return seen


def alarms(*seen):
    return {verdict.kind: verdict for verdict in steady(*seen) if verdict.level != "ok"}


@pytest.mark.parametrize(("count", "ms", "level"), [(150, 4, "caution"), (30, 20, "warning")])
def test_a_neighbour_is_named(count, ms, level):
    (verdict,) = steady(*second(count, ms))
    assert (verdict.kind, verdict.level, verdict.owner) == ("cpu_wait", level, APP)
    assert (
        verdict.culprit == ("backup (pid 8)",)
        and "60% of the time that they were ready to run" in verdict.summary
    )


def test_many_short_lived_holders_are_named_by_their_workload():
    (verdict,) = steady(*second(150, 4, holders=[process("cc1", pid) for pid in range(20, 50)]))
    assert verdict.culprit == ("cc1",)


@pytest.mark.parametrize(
    "seen",
    [second(20, 4), second(3000, 0.2), second(150, 4, ran_ms=8000)],
    ids=["little wait", "short waits", "small share"],
)
def test_mild_waits_are_quiet(seen):
    assert not steady(*seen)


def test_a_brief_wait_is_quiet():
    watch = Watch(whole_life=True)
    assert not watch.tick(*second(40, 20), times=2) + watch.finish()


def test_a_job_that_fills_its_own_cpus_is_ok():
    (verdict,) = steady(*second(300, 20, holders=(process("cc1"),), own=True))
    assert (verdict.level, verdict.case) == ("ok", "own")


@pytest.mark.parametrize(
    "machine",
    [
        process("qemu-system-x86_64"),
        process("qemu-kvm"),
        Owner(Workload("id", "db", {"lens.vm.name": "db"}), 7),
    ],
)
def test_a_virtual_machine_is_left_to_its_own_rule(machine):
    assert "cpu_wait" not in alarms(*second(150, 4, owner=machine))


@pytest.mark.parametrize(("ran_ms", "level"), [(900, "caution"), (250, "warning")])
def test_a_quota_is_no_neighbour(ran_ms, level):
    (verdict,) = steady(*second(10, 75, ran_ms=ran_ms, holders=()), CpuThrottled(APP, "/pod", 0.25, 750 * MS))
    assert (verdict.kind, verdict.level, verdict.culprit) == ("cpu_throttled", level, ("/pod",))


def test_a_quota_that_is_seldom_reached_is_quiet():
    assert not steady(*second(2, 30, holders=()), CpuThrottled(APP, "/pod", 0.5, 60 * MS))


def test_pools_are_sized_to_share_the_cpus_and_explain_the_wait():
    cause, effect = steady(*workers(4, 16, 16))
    assert "4 processes × 16 threads share 16 CPUs (by affinity)" in cause.summary
    assert cause.next_step == "Set OPENBLAS_NUM_THREADS=4 in the workload's environment, before it starts."
    assert (cause.level, effect.kind, effect.caused_by) == ("warning", "cpu_wait", cause.kind)


def test_a_quota_counts_as_the_cpus():
    seen = workers(2, 64, 2.5, affinity=lambda _: range(64))
    throttled = [CpuThrottled(process("app", pid), "/pod", 2.5, 60_000 * MS) for pid in (100, 101)]
    found = alarms(*seen, *throttled)
    assert "share 2.5 CPUs (by quota)" in found["thread_oversubscription"].summary
    assert found["thread_oversubscription"].evidence["value"] == 1
    assert found["cpu_throttled"].caused_by == "thread_oversubscription"


def test_workers_pinned_apart_each_have_their_own_cpus():
    seen = workers(4, 4, 8, affinity=lambda number: range(4 * number, 4 * number + 4))
    assert "thread_oversubscription" not in alarms(*seen)


@pytest.mark.parametrize(("system", "listed"), [(0.43, ("sched_yield (87%)",)), (0.05, None)])
def test_calls_are_listed_while_system_time_is_high(system, listed):
    owner = process("app", 100)
    calls = SystemCall(owner, "sched_yield", round(1740 * MS * system)), SystemCall(owner, "read", MS)
    verdict = alarms(*workers(1, 8, 2, system=system), *calls)["thread_oversubscription"]
    assert verdict.evidence.get("system_calls") == listed


def test_a_pool_does_not_explain_a_neighbour():
    pool = ThreadPool(APP, "OpenMP", "OMP_NUM_THREADS", 4, frozenset((0, 1)))
    found = alarms(*second(190, 20, ran_ms=200), pool)
    assert found.keys() == {"thread_oversubscription", "cpu_wait"} and not found["cpu_wait"].caused_by


def placed(name, cgroup, executable=None, **more):
    resource = {"process.linux.cgroup": cgroup, **more}
    return Owner(Workload(repr((name, resource)), name, resource), 7, executable or name)


def step(job, number):
    names = {"lens.slurm.job.id": job, "lens.slurm.step.id": number}
    return placed(f"slurm-job-{job}", f"/slurm/job_{job}", "solver", **names)


@pytest.mark.parametrize(
    ("waiter", "holder", "watched", "case"),
    [
        (placed("as", "/build"), placed("cc1", "/build"), True, "own"),
        (placed("as", "/build"), placed("as", "/build"), False, "neighbour"),
        (placed("as", "/build"), placed("cc1", "/other"), True, "neighbour"),
        (placed("as", "/"), placed("cc1", "/"), True, "neighbour"),
        (placed("shop", "/build", "python3"), placed("cc1", "/build"), True, "neighbour"),
        (step("7", "0"), step("7", "1"), True, "own"),
        (step("7", "0"), step("8", "0"), True, "neighbour"),
    ],
)
def test_a_job_may_span_sessions_and_steps(waiter, holder, watched, case):
    (verdict,) = steady(*second(150, 4, owner=waiter, holders=[replace(holder, started=int(watched))]))
    assert verdict.case == case


def test_a_steady_wait_is_told_as_soon_as_it_has_added_up():
    watch = Watch()
    assert not watch.tick(times=10) + watch.tick(*second(150, 4), times=3)
    assert [verdict.kind for verdict in watch.tick(*second(150, 4))] == ["cpu_wait"]


def shaped(seen, **fields):
    return [replace(one, **fields) if isinstance(one, ThreadPool) else one for one in seen]


def test_teams_share_the_cpus_among_their_callers():
    verdict = alarms(*shaped(workers(1, 64, 16), shape="teams"))["thread_oversubscription"]
    assert (verdict.case, verdict.evidence["value"]) == ("teams", 4)


def test_a_loaders_workers_are_judged_apart_from_the_threads_that_they_feed():
    loader = {"library": "DataLoader", "variable": "num_workers", "shape": "worker"}
    verdict = alarms(*shaped(workers(8, 1, 2), **loader))["thread_oversubscription"]
    assert "8 DataLoader workers share 2 CPUs" in verdict.summary and verdict.evidence["value"] == 2

    trainer = ThreadPool(APP, "PyTorch", "OMP_NUM_THREADS", 2, frozenset((0, 1)))
    fitting = shaped(workers(2, 1, 1, affinity=lambda _: (0, 1)), **loader)
    assert not alarms(*fitting, trainer, *second(50, 20, ran_ms=1000, holders=(APP,), own=True))
