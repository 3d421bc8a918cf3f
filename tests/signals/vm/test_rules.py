import pytest
from verdicts.batches import MS, SECOND, Watch, process

from otel_lens.signals.process.facts import Exit, OutOfMemory, Sender
from otel_lens.signals.vm.facts import VmEnd

SHELL = Sender("bash", 3)


def end(code=0, signal=None, stalls=None, name="web", **more):
    ended = Exit(process(name), 1_700_000_000 * SECOND, SECOND, code, signal, **more)
    return ended, VmEnd(ended, stalls or {})


@pytest.mark.parametrize(
    ("facts", "cause", "level", "caused_by"),
    [
        (
            end(137, "SIGKILL", oom=OutOfMemory(SHELL, "vm.scope", 1 << 30)),
            "cgroup_oom",
            "warning",
            "oom_kill",
        ),
        (end(137, "SIGKILL", oom=OutOfMemory(SHELL)), "host_oom", "warning", "oom_kill"),
        (end(134, "SIGABRT", crashes=1), "crash", "warning", "crash"),
        (end(1), "crash", "warning", None),
        (end(0, "SIGTERM", sender=SHELL), "killed", "warning", None),
        (end(0, "SIGINT"), "killed", "warning", None),
        (end(0, "SIGTERM", sender=Sender("libvirtd", 2)), "killed", "ok", None),
        (end(137, "SIGKILL", sender=Sender("libvirtd", 2)), "killed", "warning", None),
        (end(), "shutdown", "ok", None),
    ],
)
def test_each_end_has_its_cause_after_any_deeper_one(facts, cause, level, caused_by):
    watch = Watch(whole_life=True)
    *deeper, down = watch.tick(*facts)
    assert (down.kind, down.evidence["cause"], down.level, down.caused_by) == (
        "vm_down",
        cause,
        level,
        caused_by,
    )
    assert [verdict.kind for verdict in deeper] == [caused_by] * bool(caused_by)
    assert not watch.tick() + watch.finish()


def test_the_last_minutes_stalls_are_told_longest_first():
    (down,) = Watch().tick(*end(stalls={"cpu_wait": 2 * SECOND, "reclaim": 9 * SECOND, "disk": MS}))
    assert down.summary.endswith("it had 9 s freeing memory and 2 s waiting for a CPU.")
    assert (down.evidence["disk"], down.evidence["major_faults"]) == (0.001, 0)


def test_a_vm_that_goes_down_twice_is_told_twice():
    assert len(Watch().tick(*end(1), times=2)) == 2
