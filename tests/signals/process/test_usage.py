"""Memory, page faults and kills of real processes, watched as `agent` watches them."""

import contextlib
import os
import subprocess
import time

import pytest
from lab import cgroups, memory
from lab.cpu import facts, judged
from lab.memory import MIB
from lab.watching import python

from otel_lens.semconv.agent import MEMORY
from otel_lens.semconv.process import EXIT, FAULT_TYPE, FAULTS
from otel_lens.signals.process import kills
from otel_lens.signals.process.facts import Growth, Kill

PROBES = "process"
SETTINGS = {"process.growth_period": "3s", "verdicts.memory_growth.caution": "24h"}

#: `step` runs 20 times a second, until standard input ends.
STEPS = """
    import mmap, select, sys
    held = []
    mapped = mmap.mmap(-1, 1 << 30)
    print(flush=True)
    while not select.select([0], [], [], 0.05)[0]:
        exec(sys.argv[1])
"""
LEAK = "held.append(b'x' * (256 << 10))"


@contextlib.contextmanager
def started(watch, command, service="app"):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with watch.launch(command, env={"OTEL_SERVICE_NAME": service}, **pipes) as process:
        process.line = process.stdout.readline()
        yield process


def minor_faults(seen):
    return sum(r.value for r in seen.readings if r.metric is FAULTS and r.attributes[FAULT_TYPE] == "minor")


@pytest.mark.portable
def test_memory_and_faults_are_the_kernels_own_figures(watch):
    code = """
        import _thread, os, time
        held = b"x" * (23 << 20)
        for _ in range(7):  # they end with the process
            _thread.start_new_thread(lambda: (b"x" * (1 << 20), time.sleep(100)), ())
        print(flush=True)
        os.read(0, 1)
        more = b"x" * (5 << 20)
        os._exit(0)
    """
    watch.read()
    with started(watch, python(code)) as process:
        seen = watch.until(lambda seen: any(r.metric is MEMORY and r.value > 30 * MIB for r in seen.readings))
        process.stdin.close()
        usage = os.wait4(process.pid, 0)[2]
    seen.add(watch.read())
    assert max(r.value for r in seen.readings if r.metric is MEMORY) < 60 * MIB
    # The kernel may fault once or twice after the exit's tracepoint, to clear a thread's id.
    assert minor_faults(seen) == pytest.approx(usage.ru_minflt, abs=8)


def test_a_leak_is_told_and_its_twins_are_not(watch):
    twins = {
        "churns": "held.append(b'x' * (2 << 20)); held[8:] and held.clear()",
        "loaded": "held = held or [b'x' * (30 << 20)]",
        "shares": "mapped.write(bytes(256 << 10))",
    }
    with contextlib.ExitStack() as stack:
        for name, step in twins.items():
            stack.enter_context(started(watch, python(STEPS, step), name))
        leaking = stack.enter_context(started(watch, python(STEPS, LEAK)))
        seen = judged(watch, lambda seen: "memory_growth" in seen.alarms)
    assert {fact.owner.pid for fact in facts(seen, Growth)} == {leaking.pid}
    verdict = seen.alarms["memory_growth"]
    assert verdict.owner.pid == leaking.pid and 0 < verdict.evidence["rate"] < 8 * MIB


@pytest.mark.guest
def test_a_leak_meets_its_cgroups_limit(watch):
    with memory.limited(400 * MIB) as folder, started(watch, cgroups.inside(folder, python(STEPS, LEAK))):
        evidence = judged(watch, lambda seen: "memory_growth" in seen.alarms).alarms["memory_growth"].evidence
    assert (evidence["cgroup"], evidence["limit"]) == (folder.name, 400 * MIB)
    assert evidence["time_left"] * evidence["rate"] + evidence["resident"] == pytest.approx(
        400 * MIB, rel=0.1
    )


#: Prints the pids of a child and a grandchild, and then runs its argument.
FAMILY = """
    import ctypes, os, signal, sys
    pids, told = os.pipe()
    if not (child := os.fork()):
        if not os.fork():
            ctypes.CDLL(None).prctl(1, signal.SIGKILL * (sys.argv[1] == "orphan"))  # at its parent's death
            os.write(told, b"%d" % os.getpid())
        os.read(0, 1)
        os._exit(0)
    print(child, grandchild := int(os.read(pids, 16)), flush=True)
    exec(sys.argv[2])
    os.read(0, 1)
"""


def after_kills(watch, exits):
    seen = watch.until(lambda seen: seen.total(EXIT).count >= exits)
    time.sleep(kills._TEARDOWN_NS / 1e9)
    return facts(seen.add(watch.read()), Kill)


@pytest.mark.portable
def test_a_kill_from_outside_is_told_and_a_teardown_is_not(watch):
    """Five workloads at once, so that they share one wait. A sibling of theirs is the outsider."""
    families = {
        "whole": ("", ""),
        "victim": ("", ""),
        "gives up": ("", "os.wait()\nwhile os.path.exists(f'/proc/{grandchild}/fd/1'): pass\nos._exit(1)"),
        "by its parent": ("orphan", "os.kill(child, 9)"),
        "by its grandparent": ("", "os.kill(grandchild, 9)"),
    }
    watch.read()
    with contextlib.ExitStack() as stack:
        pids = {}
        for name, how in families.items():
            process = stack.enter_context(started(watch, python(FAMILY, *how), name))
            pids[name] = process.pid, *map(int, process.line.split())
        victims = *pids["whole"][::-1], pids["victim"][1], *pids["gives up"][:0:-1]
        with subprocess.Popen(["sh", "-c", 'kill -KILL "$@"', "sh", *map(str, victims)]) as outsider:
            assert outsider.wait() == 0
        told = after_kills(watch, 10)
    expected = {pids["victim"][1], *pids["gives up"][1:]}
    assert {kill.exit.owner.pid for kill in told} == expected
    assert {(kill.by, kill.exit.sender.pid) for kill in told} == {("sent", outsider.pid)}
