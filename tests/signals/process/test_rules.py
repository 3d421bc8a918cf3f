import pytest
from verdicts.batches import APP, SECOND, Watch, process

from otel_lens.signals.process.facts import CRASH_SIGNALS, Exit, OutOfMemory, Sender


def killed(signal, owner=APP, **more):
    return Exit(owner, 1_700_000_000 * SECOND, SECOND, 137, signal, **more)


@pytest.mark.parametrize("signal", sorted(CRASH_SIGNALS))
def test_a_crash_is_told_at_once_and_once(signal):
    watch = Watch(whole_life=True)
    (verdict,) = watch.tick(killed(signal, crashes=1))
    assert (verdict.kind, verdict.level, verdict.culprit) == ("crash", "warning", ("app (pid 7)",))
    assert signal in verdict.summary
    assert not watch.tick(times=3) + watch.finish()


def test_a_kill_is_neither_a_crash_nor_the_oom_killers():
    assert not Watch().tick(killed("SIGKILL", sender=Sender("bash", 3)))


def test_a_storm_of_crashes_is_one_crash_and_one_loop():
    storm = [killed("SIGSEGV", process("app", pid), crashes=pid) for pid in range(1, 500)]
    assert [verdict.kind for verdict in Watch().tick(*storm, times=20)] == ["crash", "crash_loop"]


def test_what_counts_as_a_loop_can_be_set():
    watch = Watch(crash_loop={"warning": 5}, crash={"enabled": False})
    assert not watch.tick(killed("SIGSEGV", crashes=4))
    assert "5 times within 300 s" in watch.tick(killed("SIGABRT", crashes=5))[0].summary


@pytest.mark.parametrize(
    ("where", "said"),
    [((), "the host had no memory left that"), (("job", 2 << 30), "job was at its memory limit of 2 GiB")],
)
def test_an_oom_kill_names_victim_trigger_and_what_ran_out(where, said):
    (verdict,) = Watch().tick(killed("SIGKILL", oom=OutOfMemory(Sender("load\x1b", None), *where)))
    assert (verdict.kind, verdict.culprit) == ("oom_kill", ("app (pid 7)", "load\x1b"))
    assert said in verdict.summary and " load\\x1b " in verdict.summary
    assert ("cpuset.mems" in verdict.next_step) == (not where)
