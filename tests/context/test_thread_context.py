"""The scenarios in apps/ check the thread context from inside, at every step."""

import os
import sysconfig

import pytest

from otel_lens import context

THREADS = [
    "nested",
    "unsampled",
    "remote_parent",
    "thousands_of_open_spans",
    "many_threads",
    "pool",
    "idle_pool_worker",
    "ended_elsewhere",
    "ended_while_current",
    "span_in_thread_teardown",
    "c_thread_calls_twice",
    "forked",
    "forked_by_c",
    "forked_without_handlers",
    "fork_spares_a_reused_descriptor",
    "greenlets",
    "odd_contexts",
    "errors_pass_through",
]
LOOPS = ["many_tasks", "callbacks", "background_task_outlives_span", "loop_inside_span"]


@pytest.mark.parametrize("scenario", THREADS)
def test_threads(python, scenario):
    assert python("threads.py", scenario) == "ok"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("scenario", LOOPS)
def test_event_loops(python, scenario, loop):
    assert python("loops.py", scenario, loop) == "ok"


def test_one_library_serves_every_python(python, sdk_python):
    env = context.environment({**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")})
    has_eager_tasks = python("-c", "import sys; print(sys.version_info >= (3, 12))", executable=sdk_python)
    for scenario in ["callbacks", "loop_inside_span"] + ["eager_tasks"] * (has_eager_tasks == "True"):
        assert python("loops.py", scenario, "asyncio", env=env, executable=sdk_python) == "ok"
    for scenario in ["forked", "span_in_thread_teardown"]:
        assert python("threads.py", scenario, env=env, executable=sdk_python) == "ok"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_sdk_imported_inside_a_running_loop(python, loop):
    script = f"""
import {loop}
async def serve():
    import kit, loops
    await loops.callbacks()
    kit.done()
{loop}.run(serve())
"""
    assert python("-c", script) == "ok"


def test_a_loop_that_is_only_marked_as_running_publishes_nothing(python):
    """As under Playwright's sync API. It cannot be told from a loop whose switches go unseen."""
    script = """
import asyncio, kit
loop = asyncio.new_event_loop()
asyncio._set_running_loop(loop)
with kit.tracer.start_as_current_span("request") as span:
    kit.expect(None)
    asyncio._set_running_loop(None)
    kit.expect(span)
loop.close()
kit.done()
"""
    assert python("-c", script) == "ok"


def test_a_pool_of_greenlets(python):
    script = """
from gevent import monkey; monkey.patch_all()
import kit, threads
threads.pool()
threads.nested()
kit.done()
"""
    assert python("-c", script) == "ok"
