import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from lab import compile, cuda, disks, holdings, lens, publishers
from lab.watching import Watcher

from otel_lens import context
from otel_lens.context import injection
from otel_lens.model import LensError
from otel_lens.semconv.timeline import PARTIAL, SPAN_TIME, TIME
from otel_lens.sensor.scope import Targets
from otel_lens.signals.time_budget.facts import SlowSpan
from otel_lens.timeline.sieve import Sieve
from otel_lens.timeline.span_log import RECORD
from otel_lens.timeline.span_log_layout import END

PROBES = ["block"]
APP = [sys.executable, str(compile.PROGRAMS / "time_budget_app.py")]

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def disk():
    with disks.loop() as disk:
        yield disk


def publishing(watch, variables):
    """The environment for a Python program that is launched as `run` would launch it."""
    return injection.environment([sys.executable], watch.sensor.environment(variables))


def budget_of(seen, told):
    """The span's one budget, which must lie exactly over it and add up to it."""
    (span,) = (span for span in seen.spans("time budget") if span.parent.span_id.hex() == told["id"])
    parts = {part: span.attributes[key] for part, key in TIME.items()}
    assert (span.start_ns, span.end_ns) == (told["start"], told["end"])
    assert sum(round(seconds * 1e9) for seconds in parts.values()) == told["end"] - told["start"]
    assert min(parts.values()) >= 0
    causes = next((f.causes_ns for f in seen.facts if isinstance(f, SlowSpan) and f.budget is span), {})
    duration, partial = (told["end"] - told["start"]) / 1e9, span.attributes[PARTIAL]
    return SimpleNamespace(parts=parts, duration=duration, told=told, causes=causes, partial=partial)


def budgets(watch, *scenarios, name=None, **variables):
    seen = watch([*APP, *scenarios], env=publishing(watch, os.environ | variables))
    told = [json.loads(line) for line in seen.output.splitlines()]
    found = [budget_of(seen, one) for one in told if one["name"] == (name or scenarios[0])]
    assert found and not any(budget.partial for budget in found)
    return found


def error(budget, part):
    """Against the thread's own clocks, as a share of the span. What they leave over was spent in `part`."""
    expected = dict.fromkeys(TIME, 0) | {key: budget.told[key] for key in ("cpu", "runqueue")}
    expected[part] += budget.duration - sum(expected.values())
    return max(abs(budget.parts[key] - expected[key]) for key in TIME) / budget.duration


def undisturbed(measure, is_right):
    """A busy host or a hypervisor's pause stretches a scenario, so one that is off is measured again."""
    for _ in range(8):
        if is_right(result := measure()):
            return result
    raise AssertionError(result)


def accurate(measure, part):
    """The median of five, as the best could hide an error that most of them have."""
    budget = sorted((measure() for _ in range(5)), key=lambda budget: error(budget, part))[2]
    assert error(budget, part) < 0.05, budget
    return budget


@pytest.mark.parametrize(
    ("scenario", "part"),
    [
        *[("compute", "cpu"), ("crowded", "runqueue"), ("sleep", "sleep"), ("read", "disk")],
        *[("receive", "network"), ("poll", "network"), ("lock", "lock"), ("gil", "lock"), ("child", "other")],
    ],
)
def test_each_part_is_within_5_percent(watch, disk, scenario, part):
    budget = accurate(lambda: budgets(watch, scenario, DISK=disk.path)[0], part)
    assert budget.parts[part] > 0.002
    culprit = {
        "disk": disk.name,
        "network": f"127.0.0.1:{budget.told.get('port')}",
        "other": "a child process",
    }
    assert budget.causes[part, culprit.get(part, "")] > 0.002e9


@pytest.mark.parametrize("name", ["nested", "inner"])
def test_a_span_includes_its_children_however_brief(watch, name):
    budget = accurate(lambda: budgets(watch, "nested", name=name)[0], "sleep")
    assert budget.parts["sleep"] > 0.1


@pytest.mark.parametrize("scenario", ["parallel", "sharing"])
def test_threads_that_work_at_once_share_the_time_and_joining_them_is_no_lock(watch, scenario):
    def is_right(budget):
        return budget.parts["sleep"] > 0.19 and budget.parts["lock"] < 0.1 * budget.duration

    undisturbed(lambda: budgets(watch, scenario)[0], is_right)


def test_a_task_awaits_while_others_hold_the_loop(watch):
    def is_right(one):
        awaited = one.duration - one.told["busy"]
        return abs(one.parts["await"] - awaited) < 0.05 * awaited and abs(one.parts["sleep"] - 0.05) < 0.0025

    assert len(undisturbed(lambda: budgets(watch, "awaiting"), lambda found: all(map(is_right, found)))) == 3


@pytest.mark.parametrize("scenario", ["outlived", "outlived_by_child"])
def test_nothing_is_charged_after_the_end(watch, scenario):
    def is_right(budget):
        return abs(budget.parts["sleep"] - 0.2) < 0.01 and abs(budget.parts["network"] - 0.05) < 0.01

    undisturbed(lambda: budgets(watch, scenario, name="outlived")[0], is_right)


def test_a_wait_that_is_still_going_on_is_not_taken_for_computing(watch):
    with watch.start([*APP, "abandoned"], env=publishing(watch, os.environ), stdin=subprocess.PIPE):
        (span,) = watch.until(lambda seen: seen.spans("time budget")).spans("time budget")
    assert span.attributes[TIME["network"]] > 4 * span.attributes[TIME["cpu"]]


def test_waits_that_straddle_ticks_are_whole(watch):
    def measure():
        env = publishing(watch, os.environ)
        with watch.start([*APP, "nested"], env=env, stdout=subprocess.PIPE) as process:
            seen = watch.until(lambda _: process.poll() is not None).add(watch.read())
            return budget_of(seen, json.loads(process.stdout.readlines()[-1]))

    assert accurate(measure, "sleep").parts["sleep"] > 0.1


@pytest.mark.parametrize("scenario", ["gpu", "gpu_blocking"])
def test_cuda_calls_are_neither_computing_nor_counted_twice(tmp_path, scenario):
    def is_right(budget):
        parts, margin = budget.parts, 0.05 * budget.duration
        calls = [parts["gpu_copy"], parts["gpu_sync"]]  # 0.2 s each, less the time without a CPU
        return (
            abs(parts["cpu"] - 0.1) < margin
            and abs(sum(calls) + parts["runqueue"] + 0.1 - budget.duration) < margin
            and all(max(0.2 - parts["runqueue"] - margin, 0) < time < 0.2 + margin for time in calls)
        )

    env = cuda.stand_ins(tmp_path)
    with contextlib.closing(Watcher({"probes": ["cuda"]})) as watch:
        undisturbed(lambda: budgets(watch, scenario, name="gpu", **env)[0], is_right)


def test_short_and_unsampled_spans_get_none(watch):
    seen = watch([*APP, "brief", "unsampled"], env=publishing(watch, os.environ))
    told = [json.loads(line) for line in seen.output.splitlines()]
    long = {one["id"] for one in told if one["end"] - one["start"] > 10**7}
    assert len(told) == 200
    assert {span.parent.span_id.hex() for span in seen.spans("time budget")} == long


def test_a_forked_worker_that_exits_at_once_gets_its_budget_and_its_log_is_closed(watch):
    def logs():
        return sum("otel_lens_spans" in path for path in holdings.files("self"))

    (budget,) = budgets(watch, "forked", name="sleep")
    assert budget.parts["sleep"] > 0.1
    watch.until(lambda _: not logs())


def test_work_done_elsewhere_is_summarised(watch, disk):
    def measure():
        env = publishing(watch, os.environ | {"DISK": disk.path})
        seen = watch([*APP, "engine", "compute"], env=env)
        names = {one["id"]: one["name"] for one in map(json.loads, seen.output.splitlines())}
        return {names[span.parent.span_id.hex()]: span.attributes for span in seen.spans("shared work")}

    for attributes in undisturbed(measure, lambda shared: shared.keys() == {"engine", "afterwards"}).values():
        assert attributes["lens.shared"] is True
        assert attributes["lens.shared.block.read.size"] >= 23 * (16 << 20)
        assert "python" in attributes["lens.shared.processes"][0]


@pytest.mark.portable
def test_another_publisher_gets_a_partial_budget_once_its_span_is_quiet(watch):
    watch.sensor.environment({})
    arguments = publishers.command("local_exec_pie")
    with watch.start(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        publisher = publishers.Publisher(process)
        publisher.publish("foreign")
        watch.until(lambda _: watch.sensor.shared.kernel.maps["publishers"].get(process.pid))
        span = publisher.span(thread=1)
        publisher.where(thread=1)
        for _ in range(3):  # it waits on a semaphore for longer than a span takes to go quiet
            time.sleep(0.4)
            assert not watch.read().spans("time budget")
        publisher.end_span(thread=1)
        (budget,) = watch.until(lambda seen: seen.spans("time budget")).spans("time budget")
    assert (budget.parent.trace_id.hex(), budget.parent.span_id.hex()) == span[:2]
    assert budget.attributes[PARTIAL] and not budget.attributes[TIME["cpu"]]
    assert budget.attributes[TIME["lock"]] > 1
    assert sum(budget.attributes[key] for key in TIME.values()) == pytest.approx(budget.longest_ns / 1e9)


@pytest.mark.parametrize("scenario", ["on_request", "on_request_in_worker"])
def test_the_agent_finds_a_new_process_and_hooks_nothing_before(scenario):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = ["sh", "-c", 'read go; exec "$@"', "sh", *APP, scenario]
    with (
        subprocess.Popen(command, env=context.environment(os.environ), **pipes) as process,
        contextlib.closing(Watcher({"probes": PROBES}, Targets(pids=(process.pid,)))) as watch,
    ):

        def ask():
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def is_whole(_):
            told, seen = ask(), watch.read()
            return seen.spans("time budget", {PARTIAL: False}) and budget_of(seen, told).parts["sleep"] > 0.1

        assert not watch.sensor.shared.kernel.maps["budget_state"].get(0).on
        ask()
        watch.until(is_whole, 60)


@pytest.mark.parametrize(
    "setting", [{"time_budget.enabled": False}, {"spans.level": "verdicts"}, {"time_budget.threshold": "1h"}]
)
def test_settings_turn_it_off(setting):
    with contextlib.closing(Watcher({"probes": PROBES, **setting})) as watch:
        assert not watch([*APP, "sleep"], env=publishing(watch, os.environ)).spans("time budget")


def test_a_budget_that_is_not_sent_gets_no_verdict():
    """Without `block`: if Python's files are not cached, their reads compete for the one span."""
    with contextlib.closing(Watcher({"probes": ["tcp"], "spans.per_second": 0.1})) as watch:
        seen = watch([*APP, "sleep", "sleep", "sleep"], env=publishing(watch, os.environ))
    assert len(seen.spans("time budget")) == 1
    assert [(drop.probe, drop.count) for drop in seen.drops if drop.reason == "span_budget"] == [
        ("time_budget", 2)
    ]
    assert [fact.budget for fact in seen.facts if isinstance(fact, SlowSpan)] == seen.spans("time budget")


def test_a_short_scripts_last_span_gets_its_budget_and_verdict(tmp_path):
    recording = undisturbed(
        lambda: lens.run(tmp_path, [*APP, "sleep"], "--probes", "tcp"), lambda made: made.verdicts
    )
    (budget,), (verdict,) = recording.spans("time budget"), recording.verdicts
    assert budget.parent_id == json.loads(recording.result.stdout)["id"]
    assert budget.resource["service.name"] == "budgeted"
    assert (verdict["kind"], verdict["level"]) == ("time_budget", "ok")
    assert verdict["span"].parent_id == budget.span_id
    assert budget.start < verdict["span"].start < verdict["span"].end < budget.end
    assert verdict["summary"] in recording.result.stderr
    assert budget.attributes["lens.budget.summary"].startswith("sleep ")
    assert "Time in application spans" in recording.result.stderr


def looked_at(watch, command, env):
    """Has `on_request` make a span once the agent has looked at the process, and returns all budgets."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with watch.start([*command, "on_request"], env=env, **pipes) as process:
        process.stdout.readline()
        logs, deadline = watch.probe("time_budget")._logs, time.monotonic() + 60
        while not logs._found:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        told = [json.loads(line) for line in process.communicate("\n")[0].splitlines()]
    seen = watch.read()
    return [budget_of(seen, one) for one in told]


@pytest.mark.parametrize("obstacle", ["copy", "no uprobe"])
def test_spans_that_run_could_not_see_from_their_start_are_partial(obstacle, tmp_path, monkeypatch):
    def refuse(*_):
        raise LensError("No uprobes", "None")

    with contextlib.closing(Watcher({"probes": PROBES})) as watch:
        if obstacle == "no uprobe":
            monkeypatch.setattr(watch.sensor.shared.kernel, "attach_uprobes", refuse)
        env = context.environment(watch.sensor.environment(os.environ))
        if obstacle == "copy":
            env["PYTHONPATH"] = str(shutil.copytree(context.FOLDER, tmp_path / "copy"))
        last, first = undisturbed(
            lambda: looked_at(watch, [*APP, "sleep"], env), lambda both: both[1].partial
        )
    assert not first.parts["cpu"]
    assert not last.partial and last.parts["sleep"] > 0.1


@pytest.mark.parametrize("offset", ["-5", "1000"])
def test_a_time_namespace_is_allowed_for(watch, offset):
    command = ["unshare", "--time", "--fork", "--boottime", offset, *APP]
    (budget,) = looked_at(watch, command, publishing(watch, os.environ))
    assert not budget.partial and budget.parts["sleep"] > 0.1


def test_a_worker_whose_spans_are_all_short_is_known_to_make_spans():
    sieve = Sieve(10)
    assert not list(sieve((), 1, memoryview(RECORD.pack(1, END << 24, 5, b"a", b"", b"", 1, 5))))
    assert sieve.saw_spans


def test_absurd_times_add_no_more_to_the_counter_than_was_observed(watch):
    env, began = publishing(watch, os.environ), time.monotonic()
    seen = watch([*APP, "sleep", "absurd"], env=env)
    assert len(seen.spans("time budget")) == 2
    counted = sum(reading.value for reading in seen.readings if reading.metric == SPAN_TIME)
    assert 0.19 < counted < time.monotonic() - began
