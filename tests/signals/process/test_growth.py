"""What counts as a climb, how much room is left, and the verdict on both."""

import mmap

import pytest
from verdicts.batches import APP, SECOND, Watch, process

from otel_lens.signals.process import headroom
from otel_lens.signals.process.climb import Climb
from otel_lens.signals.process.facts import Growth, Headroom
from otel_lens.signals.process.sampler import Sample, Used
from otel_lens.signals.process.usage import _Process

MIB, MINUTE = 1 << 20, 60 * SECOND


def rate(mib_at, until, step):
    climb = Climb()
    for second in range(0, until + 1, step):
        climb.add(second * SECOND, round(mib_at(second) * MIB), MINUTE)
    return climb.rate(MINUTE) / MIB


@pytest.mark.parametrize("step", [1, 10])
@pytest.mark.parametrize(
    ("mib_at", "until", "expected"),
    [
        pytest.param(lambda t: 50 + 2 * t, 60, 2, id="leak"),
        pytest.param(lambda t: 50 + 2 * t, 600, 2, id="long leak"),
        pytest.param(lambda t: 50 + 20 * (t // 10), 90, 2, id="stairs"),
        pytest.param(lambda t: 50 + 2 * t, 50, 0, id="too short"),
        pytest.param(lambda t: 50 + 2 * max(t - 100, 0), 150, 0, id="too short after a rest"),
        pytest.param(lambda t: 50 + 100 * min(t, 40), 60, 0, id="a load that ends"),
        pytest.param(lambda t: 50 + 4000 * (t > 30), 60, 0, id="one allocation"),
        pytest.param(lambda t: 50 + 10 * (t % 40), 110, 0, id="collected"),
    ],
)
def test_only_a_lasting_climb_has_a_rate(mib_at, until, expected, step):
    assert rate(mib_at, until, step) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("limit", "usage", "prefix"),
    [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")],
)
def test_the_tightest_limit_counts_and_cached_files_are_room(tmp_path, limit, usage, prefix):
    stat = f"{prefix}active_file {MIB}\n{prefix}inactive_file {2 * MIB}\n"
    for name, most, used in (
        ("pod", 20 * MIB, 18 * MIB),
        ("pod/a", 16 * MIB, 4 * MIB),
        ("pod/a/b", "max", 0),
    ):
        (folder := tmp_path / name).mkdir()
        for file, text in {limit: most, usage: used, "memory.stat": stat, "cgroup.procs": ""}.items():
            (folder / file).write_text(str(text))
    assert headroom.of_cgroup(folder) == Headroom(5 * MIB, 20 * MIB, "pod")
    assert headroom.of_cgroup(None).cgroup is None


def growth(seconds_left, owner=APP, cgroup="job"):
    return Growth(owner, 500 * MIB, MIB, MINUTE, Headroom(seconds_left * MIB, 1024 * MIB, cgroup))


@pytest.mark.parametrize(("left", "levels"), [(601, []), (600, ["caution"]), (60, ["warning"])])
@pytest.mark.parametrize("cgroup", ["job", None])
def test_the_time_left_gives_the_level(left, levels, cgroup):
    assert [verdict.level for verdict in Watch().tick(growth(left, cgroup=cgroup), times=3)] == levels


def test_it_names_process_rate_and_time_left():
    assert Watch().tick(growth(300))[0].summary == (
        "The memory of app (pid 7) has climbed by 1 MiB a second for 60 s, to 500 MiB: "
        "at that rate cgroup job meets its limit of 1 GiB in 300 s."
    )


def test_workers_that_leak_alike_are_judged_together_and_strangers_are_not():
    (verdict,) = Watch().tick(*(growth(2000, process("app", pid)) for pid in range(1, 9)))
    assert (verdict.culprit, verdict.evidence["time_left"]) == (("app",), 250)
    assert not Watch().tick(*(growth(2000, process(f"app{n}")) for n in range(8)))


def test_no_verdict_comes_sooner_than_a_lowered_caution():
    watch = Watch(memory_growth={"caution": "30s"})
    assert not watch.tick(growth(45))
    assert watch.tick(growth(20))[0].level == "warning"


@pytest.mark.parametrize(
    ("faulted", "peak", "fallen"), [(10, 100, False), (500, 110, False), (500, 100, True)], ids=str
)
def test_a_climb_under_an_old_peak_may_be_churn_if_its_pages_are_faulted_in_often(faulted, peak, fallen):
    """In MiB, it grows from 50 to 60."""
    first = Sample(0, Used(), 50 << 20, 50 << 20, peak=100 << 20)
    last = Sample(1, Used((faulted << 20) // mmap.PAGESIZE), 60 << 20, 60 << 20, peak=peak << 20)
    assert _Process(None, None, last, first_peak=first).may_have_fallen() == fallen
