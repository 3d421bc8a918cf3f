"""Rules tuned or silenced for one workload, device or peer."""

import pytest
from verdicts.batches import AGENT, APP, NEIGHBOUR, Watch, connects, process, requests

from otel_lens import config
from otel_lens.model import Owner, Workload
from otel_lens.model.override import Pattern
from otel_lens.signals.gpu.facts import GpuHealth
from otel_lens.verdicts.judge import Judge


@pytest.fixture
def settings(tmp_path):
    def settings(*overrides, general=""):
        (file := tmp_path / "lens.toml").write_text("\n[[overrides]]\n".join((general, *overrides)))
        return config.load(file, {}, {}, {})

    return settings


def told(settings, *seen):
    watch = Watch()
    watch.judge = Judge(settings, AGENT, whole_life=False)
    return {
        (v.owner.workload.name, v.level, *v.culprit) for v in watch.tick(*seen, times=8) if v.level != "ok"
    }


def test_a_device_has_its_own_limit(settings):
    seen = requests(40, 15, device="sda"), requests(40, 15, device="nvme0n1")
    assert {one[2] for one in told(settings(), *seen)} == {"sda", "nvme0n1"}
    slower = settings('device = "sd*"\nverdicts.disk_slow.caution = "50ms"')
    assert {one[2] for one in told(slower, *seen)} == {"nvme0n1"}
    stricter = settings('device = "sda"\nverdicts.disk_slow.warning = "10ms"')
    assert {one[1:3] for one in told(stricter, *seen)} == {("warning", "sda"), ("caution", "nvme0n1")}


def test_a_silenced_workload_is_still_a_culprit(settings):
    seen = requests(1000, 30, NEIGHBOUR), requests(30, 30, APP)
    quiet = settings('workload = "backup"\ndevice = "sda"\nverdicts.disk_slow.enabled = false')
    assert told(quiet, *seen) == {("app", "caution", "sda", NEIGHBOUR.label)}


@pytest.mark.parametrize("peer", ["10.0.0.7", "10.0.0.7:6379", "10.0.0.0/29", "*:6379"])
def test_a_silenced_peer_neither_hides_nor_adds_to_another(settings, peer):
    quiet = settings(f'peer = "{peer}"\nverdicts.net_connect_fail.enabled = false')
    loud, other = connects(100, "ECONNREFUSED"), connects(1, "ECONNREFUSED", to="10.0.0.9", port=80)
    assert told(quiet, loud) == set()
    assert told(quiet, loud, other) == {("app", "caution", "10.0.0.9:80")}


@pytest.mark.parametrize("peer", ["[fd00::7]:6379", "fd00::/64", "fd00:0::7"])
def test_an_ipv6_peer(settings, peer):
    quiet = settings(f'peer = "{peer}"\nverdicts.net_connect_fail.enabled = false')
    assert told(quiet, connects(100, "ECONNREFUSED", to="fd00::7")) == set()
    assert told(quiet, connects(100, "ECONNREFUSED", to="fd01::7"))


def test_the_last_override_decides_and_may_turn_a_rule_on(settings):
    pod = Owner(Workload("id", "web", {"container.id": "3f1c9a"}), 9, "web")
    seen = [connects(5, "ECONNREFUSED", owner) for owner in (APP, NEIGHBOUR, pod)]
    tuned = settings(
        'workload = ["app", "backup", "3f1c*"]\nverdicts.net_connect_fail.enabled = true',
        'workload = "backup"\nverdicts.net_connect_fail.enabled = false',
        'workload = "app"\nverdicts.disk_slow.enabled = false',
        general="verdicts.net_connect_fail.enabled = false",
    )
    assert {one[0] for one in told(tuned, *seen)} == {"app", "web"}


def test_a_fault_that_many_workloads_share_goes_by_their_override(settings):
    batch = [process(f"batch-{n}", 10 + n) for n in range(30)]
    slow = [requests(1, 15, owner) for owner in batch]
    assert told(settings(), *slow) == {("otel-lens", "caution", "sda")}
    assert told(settings('workload = "batch-*"\nverdicts.disk_slow.enabled = false'), *slow) == set()
    refused = [connects(1, "ECONNREFUSED", owner) for owner in batch]
    tuned = settings('workload = "batch-*"\nverdicts.net_connect_fail.caution = 20')
    assert ("otel-lens", "warning", "10.0.0.7:6379") in told(tuned, *refused)


def test_a_peer_is_matched_once_however_long_it_is_watched(settings, monkeypatch):
    asked, matches = [], Pattern.matches
    monkeypatch.setattr(Pattern, "matches", lambda *given: asked.append(given) or matches(*given))
    many = [f'peer = "10.{n}.0.0/16"\nverdicts.net_connect_fail.caution = {n}' for n in range(1, 31)]
    assert told(settings(*many), *(connects(1, to=f"10.0.0.{n}") for n in range(20))) == set()
    assert len(asked) == 30 * 20


def test_a_gpu_is_a_device(settings):
    seen = [GpuHealth(index, ("hardware_thermal",)) for index in (0, 1)]
    assert len(told(settings(), *seen)) == 2
    quiet = settings('device = "GPU 1"\nverdicts.gpu_throttled.enabled = false')
    assert {one[2] for one in told(quiet, *seen)} == {"GPU 0"}


def test_an_open_incident_outlives_a_reload_and_then_closes(settings):
    watch, failing = Watch(), connects(1, "ECONNREFUSED")
    (opened,) = watch.tick(failing, times=10)
    watch.judge.tune(settings())
    assert watch.tick(failing, times=10) == []
    watch.judge.tune(settings(general="verdicts.net_connect_fail.enabled = false"))
    (closed,) = watch.tick(failing, times=61)
    assert (closed.incident_id, closed.incident_state) == (opened.incident_id, "closed")
