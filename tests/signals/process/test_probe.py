import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from lab import cgroups, lens, memory
from lab.cpu import facts, judged, running
from lab.memory import MIB
from lab.watching import Watcher, python

from otel_lens.semconv.memory import CAUSE, RECLAIM
from otel_lens.semconv.process import EXEC, EXIT, OOM_KILLS, OUTCOME, SIGNAL
from otel_lens.sensor import owners
from otel_lens.signals.process.facts import Exit

PROBES = "process,memory"
SEGFAULT = python("import ctypes; ctypes.string_at(0)")
TRACEPARENT = f"00-{'4b' * 16}-{'7c' * 8}-01"

pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def _no_core_files():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)


def sh(script, *arguments):
    return ["sh", "-c", script, "sh", *map(str, arguments)]


def repeat(times, *command):
    return sh('n=$1; shift; while [ $((n -= 1)) -ge 0 ]; do "$@"; done; true', times, *command)


def ending(watch, command):
    """The verdicts on a command that may end in any way."""
    with watch.start(command) as process:
        process.wait()
    seen = judged(watch, lambda seen: seen.duration_ns)
    seen.process = process
    seen.alarms = {kind: one for kind, one in seen.alarms.items() if kind not in ("fault_stall", "mem_stall")}
    return seen


def named(name):
    return lambda owner: owner.workload.name == name


@pytest.mark.portable
def test_short_processes_come_out_exactly(watch):
    seen = watch(repeat(23, "/bin/false"))
    assert seen.total(EXEC, owner=named("false")).count == 23
    lives = seen.total(EXIT, {OUTCOME: "failure"}, owner=named("false"))
    assert lives.count == sum(lives.buckets) == 23 and 0 < lives.busy_ns < seen.duration_ns
    assert seen.total(EXEC).count == seen.total(EXIT).count == 24
    assert (
        sum(span.attributes["lens.count"] for span in seen.spans("process", {"process.exit.code": 1})) == 23
    )
    assert not seen.facts


def test_a_lifetime_runs_from_fork_to_exit_through_execs(watch):
    seen = watch(sh("sleep 0.2; exec sleep 0.1"))
    (span,) = (span for span in seen.spans("process") if span.owner.pid == seen.process.pid)
    assert 0.3e9 <= span.end_ns - span.start_ns <= seen.duration_ns
    assert span.owner.executable == "sleep" and span.attributes["process.parent_pid"] == os.getpid()
    assert (seen.total(EXEC).count, seen.total(EXIT).count) == (3, 2)


@pytest.mark.portable("5.10")
def test_threads_that_exit_together_are_one_process(watch):
    code = """
        import _thread, os, time
        for _ in range(23):
            if not os.fork():
                for _ in range(8):
                    _thread.start_new_thread(time.sleep, (100,))
                os._exit(3)
            os.wait()
    """
    seen = watch(python(code))
    assert (seen.total(EXIT, {OUTCOME: "failure"}).count, seen.total(EXIT).count) == (23, 24)


@pytest.mark.portable
def test_a_crash_is_told_at_once(watch):
    seen = ending(watch, SEGFAULT)
    (verdict,) = seen.alarms.values()
    assert (verdict.kind, verdict.case, verdict.owner.pid) == ("crash", "bad_address", seen.process.pid)
    assert verdict.owner.executable == os.path.basename(os.path.realpath(sys.executable))
    assert seen.total(EXIT, {OUTCOME: "crash", SIGNAL: "SIGSEGV"}).count == 1
    assert seen.spans("process", {"error.type": "SIGSEGV", "process.exit.code": 139})


def test_an_abort_is_the_processes_own_unless_it_was_sent(watch):
    assert ending(watch, python("import os; os.abort()")).alarms["crash"].case == "aborted"
    seen = ending(watch, sh("sleep 100 & kill -ABRT $!; wait"))
    assert seen.alarms["crash"].evidence["sender"] == f"sh (pid {seen.process.pid})"


@pytest.mark.parametrize(
    "script",
    ["exit 1", "exit 139", "trap 'exit 0' SEGV; kill -SEGV $$"]
    + [f"exec env --default-signal sh -c 'kill -{name} $$'" for name in ("PIPE", "TERM", "INT", "HUP")],
)
def test_other_endings_are_no_crash(watch, script):
    seen = ending(watch, repeat(3, *sh(script)))
    assert not seen.alarms and seen.total(EXIT).count == 4 and not seen.of(EXIT, {OUTCOME: "crash"})


def test_the_third_crash_of_a_program_is_a_loop(watch):
    def crashes(times, service):
        return ending(watch, ["env", f"OTEL_SERVICE_NAME={service}", *repeat(times, *SEGFAULT)])

    assert list(crashes(2, "flaky").alarms) == list(crashes(1, "other").alarms) == ["crash"]
    assert crashes(1, "flaky").alarms["crash_loop"].evidence["crashes"] == 3


def test_the_commands_own_crash_gets_its_verdict_after_a_childs(tmp_path):
    code = "import os; child = os.fork(); child and os.wait(); print(os.getpid(), flush=True); os.abort()"
    recording = lens.run(tmp_path, python(code), "--probes", "process", status=134)
    crashed = [str(verdict["span"].attributes["process.pid"]) for verdict in recording.alarms()]
    assert crashed == recording.result.stdout.split()
    assert "it aborted itself (SIGABRT)" in recording.result.stderr


def test_arguments_leave_only_on_request(tmp_path):
    command = sh("kill -SEGV $$", "--password=hunter2", os.fsdecode(b"\xff\x1b[2J"), "x" * 5000)
    recording = lens.run(tmp_path, command, "--probes", "process", status=139)
    assert recording.alarms() and "hunter2" not in recording.path.read_text() + recording.result.stderr

    wanted = {"OTEL_LENS_PROCESS_ARGUMENTS": "true"}
    recording = lens.run(tmp_path, command, "--probes", "process", env=wanted, status=139)
    *whole, cut = recording.spans("process")[0].attributes["process.command_args"]
    assert whole == [*command[:5], "\ufffd\x1b[2J"] and 900 < len(cut) < 1024
    assert recording.alarms()[0]["evidence.arguments"] == [*whole, cut]


def test_a_child_and_its_crash_lie_under_the_span_that_started_it(tmp_path):
    code = """if True:
        import os, subprocess
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        with trace.get_tracer("test").start_as_current_span("convert") as span:
            subprocess.run(["sh", "-c", "/bin/true; kill -SEGV $$"])
        with trace.get_tracer("test").start_as_current_span("finish") as last:
            print([one.get_span_context().span_id for one in (span, last)], flush=True)
            os.abort()
    """
    recording = lens.run(tmp_path, [sys.executable, "-c", code], "--probes", "process", status=134)
    convert, finish = (f"{number:016x}" for number in json.loads(recording.result.stdout))
    assert [span.parent_id for span in recording.spans("process")].count(convert) == 2
    assert {verdict["evidence.signal"]: verdict["span"].parent_id for verdict in recording.alarms()} == {
        "SIGSEGV": convert,
        "SIGABRT": finish,
    }


def test_an_agent_makes_spans_only_of_traced_processes():
    watch = Watcher({"probes": "process", "spans.level": "traced"})
    try:
        seen = watch(sh(f"/bin/false; TRACEPARENT={TRACEPARENT} /bin/true"))
    finally:
        watch.close()
    assert [(span.owner.executable, span.parent.span_id.hex()) for span in seen.intervals] == [
        ("true", "7c" * 8)
    ]


def test_a_hook_that_the_kernel_lacks_turns_off_that_part_alone(monkeypatch):
    from otel_lens.loader import attach

    real = attach.raw_tracepoint
    lacking = ("signal_generate", "mm_vmscan_memcg_reclaim_end")
    monkeypatch.setattr(
        attach, "raw_tracepoint", lambda fd, name: real(fd, name + "_gone" * (name in lacking))
    )
    watch = Watcher({"probes": PROBES})
    try:
        assert list(ending(watch, SEGFAULT).alarms) == ["crash"]
        unseen = [str(error) for name in ("process", "memory") for error in watch.probe(name).blind_spots]
    finally:
        watch.close()
    for part in ("senders of signals are not seen", "put down to the host", "memory limit are not seen"):
        assert sum(part in error for error in unseen) == 1


@pytest.mark.extended
def test_ten_thousand_short_processes_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(owners, "_LINGER_S", 0)
    monkeypatch.setattr(owners, "_SWEEP_S", 1)
    watch = Watcher({"probes": "process,memory,vm", "process.arguments": "true"})
    shared = watch.sensor.shared

    def sizes():
        names = ("processes", "leaving", "ledger_threads", "reclaims", "totals", "spans")
        kept = (shared.owners._processes, shared.owners._latest, watch.probe("process")._arguments)
        return [len(list(shared.kernel.maps[name].items())) for name in names], [*map(len, kept)]

    try:
        baseline, exits = sizes(), 0
        for _ in range(100):  # in rounds that the ring holds, however long the machine keeps us waiting
            seen = watch(repeat(100, "/bin/true"))
            exits += seen.total(EXIT, owner=named("true")).count
            assert len(seen.spans("process")) <= 22 and len(seen.of(EXIT) + seen.of(EXEC)) == 4
        watch.until(lambda _: sizes() == baseline)
    finally:
        watch.close()
    assert exits == 10_000


@pytest.mark.guest
def test_an_oom_kill_names_the_cgroup_that_ran_out(watch):
    with memory.limited(32 * MIB) as folder:
        (folder / "cgroup.subtree_control").write_text("+memory")
        seen = ending(watch, cgroups.inside(folder / "leaf", memory.hog(64)))
        assert not ending(watch, cgroups.inside(folder / "leaf", memory.hog(8))).alarms
    (verdict,) = seen.alarms.values()
    assert (verdict.kind, verdict.case, verdict.owner.pid) == ("oom_kill", "cgroup", seen.process.pid)
    assert (verdict.evidence["cgroup"], verdict.evidence["limit"]) == (folder.name, 32 * MIB)
    assert verdict.evidence["trigger"] == verdict.owner.label and verdict.evidence["peak_size"] > 16 * MIB
    assert [reading.value for reading in seen.readings if reading.metric is OOM_KILLS] == [1]


@pytest.mark.guest("5.10")
def test_a_victim_with_no_event_before_is_not_the_trigger(watch):
    code = "import os; os.fork() or (print(os.getpid(), flush=True), os.read(0, 1)); os.wait()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with memory.limited(32 * MIB) as folder, running(python(code), watch.start, **pipes) as parent:
        victim = int(parent.stdout.readline())
        (folder / "cgroup.procs").write_text(str(victim))  # the move ends what was known of it
        with open(f"/proc/{victim}/oom_score_adj", "w") as score:
            score.write("1000")
        with subprocess.Popen(memory.scored(-900, cgroups.inside(folder, memory.hog(64)))) as unwatched:
            assert unwatched.wait() == -signal.SIGKILL
        parent.wait(60)
        (ended,) = facts(watch.read(), Exit)
    assert (ended.owner.pid, ended.oom.trigger.pid, ended.oom.scope) == (victim, unwatched.pid, "cgroup")
    assert ended.owner.workload.resource["process.linux.cgroup"].endswith(folder.name)
    assert ended.owner.executable == os.path.basename(os.path.realpath(sys.executable))


@pytest.mark.guest("6.1")
def test_the_host_can_run_out_around_a_cgroup_with_room(watch):
    with memory.limited(1024 * MIB) as folder, memory.host_left_with(100 * MIB):
        seen = ending(watch, memory.scored(1000, cgroups.inside(folder, memory.hog(1000))))
    assert (seen.alarms["oom_kill"].case, seen.alarms["oom_kill"].owner.pid) == ("host", seen.process.pid)
    assert seen.total(RECLAIM, {CAUSE: "host_reclaim"}).count == seen.total(RECLAIM).count > 0


def assert_outlasts_a_burst(watch, command, kind):
    """The agent reads nothing until the end, as when it is kept from its CPU."""
    burst = """
        import os, signal, sys
        for _ in range(800):
            os.fork() or os.kill(os.getpid(), signal.SIGKILL)
            os.wait()
        os.execvpe(sys.argv[1], sys.argv[1:], {"OTEL_SERVICE_NAME": "victim"})
    """
    process = watch.start(python(burst, *command))
    with watch.stalled():
        process.wait()
    seen = judged(watch, lambda seen: seen.duration_ns)
    assert any(drop.reason == "ring_full" for drop in seen.drops)
    victim = seen.alarms[kind].owner
    assert (victim.pid, victim.workload.name) == (process.pid, "victim")


def test_a_crash_outlasts_a_burst_that_fills_the_ring(watch):
    assert_outlasts_a_burst(watch, SEGFAULT, "crash")


@pytest.mark.guest("5.10")
def test_an_oom_kill_outlasts_a_burst_that_fills_the_ring(watch):
    with memory.limited(32 * MIB) as folder:
        assert_outlasts_a_burst(watch, cgroups.inside(folder, memory.hog(64)), "oom_kill")
