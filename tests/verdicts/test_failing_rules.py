"""A rule that raises costs its own verdicts, and no others."""

import pytest
from verdicts.batches import Watch, connects, requests

from otel_lens.model import LensError
from otel_lens.model import guard as guards
from otel_lens.model.guard import Part
from otel_lens.verdicts import judge
from otel_lens.verdicts.tuning import Tuning

BROKEN = "net_connect_fail"
FAULTS = connects(60, "ETIMEDOUT"), requests(60, 1, error="EIO")


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.delenv(guards.FAIL_FAST)
    return Watch(whole_life=True)


def break_finding(patch):
    usual = Tuning.find
    patch.setattr(
        Tuning, "find", lambda self, *rest: 1 / 0 if self._rule.kind == BROKEN else usual(self, *rest)
    )


def break_wording(patch):
    usual = judge.word
    patch.setattr(judge, "word", lambda kind, *rest: 1 / 0 if kind == BROKEN else usual(kind, *rest))


@pytest.mark.parametrize("spoil", [break_finding, break_wording])
def test_other_rules_go_on_and_the_verdict_comes_once_it_can(watch, monkeypatch, spoil):
    others = [verdict.kind for verdict in Watch().tick(*FAULTS, times=12) if verdict.kind != BROKEN]
    with monkeypatch.context() as patch:
        spoil(patch)
        assert [verdict.kind for verdict in watch.tick(*FAULTS, times=12)] == others != []
        assert BROKEN not in {verdict.kind for verdict in watch.finish()}
    (drop,) = watch.judge._guard.take_drops()
    assert (drop.probe, drop.reason, drop.lossy) == ("tcp", "rule_failed", False)
    assert [(one.kind, one.incident_state) for one in watch.tick(*FAULTS, times=12)] == [(BROKEN, "opened")]


@pytest.mark.parametrize("lost", ["rule", "probe"])
def test_an_incident_that_can_no_longer_be_judged_is_not_said_to_be_over(watch, monkeypatch, lost):
    assert [verdict.kind for verdict in watch.tick(FAULTS[0], times=12)] == [BROKEN]
    assert [reading.value for reading in watch.judge.readings()] == [1]
    if lost == "rule":
        monkeypatch.setattr(guards, "OFF_AFTER_S", 0)
        break_finding(monkeypatch)
        assert watch.tick(FAULTS[0], times=120) == []
    else:
        watch.judge._guard.off[Part.of_probe("tcp")] = LensError("It failed", "Restart")
        assert watch.tick(times=120) == []
    assert [reading.value for reading in watch.judge.readings()] == [0]
