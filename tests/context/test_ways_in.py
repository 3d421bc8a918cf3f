import ast
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from otel_lens import context

INSTRUMENT = Path(sys.executable).with_name("opentelemetry-instrument")
NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
PUBLISHES_ONCE = """
import kit, threads
threads.nested()
assert len(kit.mapped("OTEL_CTX")) == len(kit.mapped("otel_lens_spans")) == 1
kit.done()
"""
PUBLISH = "import otel_lens.context; otel_lens.context.publish()"
PROVIDER = "from opentelemetry.sdk.trace import TracerProvider; provider = TracerProvider()"
SAY_IF_PUBLISHED = "print('otel_lens_spans' in open('/proc/self/maps').read())"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(context.FOLDER, tmp_path / "copied", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def bare_python(python, tmp_path):
    """Has the libraries but not otel-lens, whose entry point and path file it does not see."""
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "otel_lens" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "venv/bin/python"


def test_environment_keeps_what_was_there():
    given = {"PYTHONPATH": "/a::/b", "OTHER": "1"}
    env = context.environment(given)
    assert env == {"PYTHONPATH": f"{context.FOLDER}:/a::/b", "OTHER": "1"}
    assert given["PYTHONPATH"] == "/a::/b"
    assert context.environment(env) == env
    assert context.environment({"PYTHONPATH": ""}) == {"PYTHONPATH": str(context.FOLDER)}


def test_copied_folder_needs_no_otel_lens(python, bare_python, copy):
    script = f"{PUBLISHES_ONCE}\nimport importlib.util; assert not importlib.util.find_spec('otel_lens')"
    assert python("-c", script, env={"PYTHONPATH": str(copy)}, executable=bare_python) == "ok"


def test_one_call(python):
    assert python("-c", f"{PUBLISH}\n{PUBLISHES_ONCE}", env=os.environ) == "ok"


@pytest.mark.parametrize("more", ["", "from opentelemetry import trace; trace.set_tracer_provider(provider)"])
def test_one_call_after_the_provider_was_made(python, more):
    script = f"""
{PROVIDER}
{more}
with provider.get_tracer("early").start_as_current_span("open already") as span:
    {PUBLISH}
    import logging; logging.disable()
    import kit
    kit.expect(span)
kit.expect(None)
kit.done()
"""
    assert python("-c", script, env=os.environ) == "ok"


def test_entry_point(python):
    assert python(INSTRUMENT, sys.executable, "-c", PUBLISHES_ONCE, env=os.environ | NO_EXPORT) == "ok"


def test_folder_under_opentelemetry_instrument(python, bare_python):
    env = context.environment(os.environ | NO_EXPORT)
    assert python(INSTRUMENT, bare_python, "-c", PUBLISHES_ONCE, env=env) == "ok"


def test_the_folders_entry_point_does_nothing_on_an_old_python(python):
    ast.parse((context.FOLDER / "_otel_lens_publisher/__init__.py").read_text(), feature_version=(3, 6))
    script = f"""
import sys
sys.path.insert(0, {str(context.FOLDER)!r})
import _otel_lens_publisher
sys.version_info, finders = (3, 8, 20), sys.meta_path[:]
_otel_lens_publisher.install()
print(sys.meta_path == finders)
"""
    assert python("-c", script, env={}) == "True"


def test_every_way_at_once(python, copy):
    env = context.environment(os.environ | NO_EXPORT | {"PYTHONPATH": str(copy)})
    assert python("-c", f"{PUBLISH}\n{PUBLISHES_ONCE}", env=env) == "ok"
    assert python(INSTRUMENT, sys.executable, "-c", f"{PUBLISH}\n{PUBLISHES_ONCE}", env=env) == "ok"


@pytest.mark.parametrize("own", [None, "VALUE = 7"])
def test_other_programs_see_no_difference(python, any_python, copy, tmp_path, own):
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
    script = """
import sys
loaded = sorted(name for name in sys.modules if name != "_otel_lens_publisher")
print(sys.path, loaded, getattr(sys.modules.get("sitecustomize"), "VALUE", None))
"""
    plain = python("-c", script, env={"PYTHONPATH": str(tmp_path)}, executable=any_python)
    assert python("-c", script, env={"PYTHONPATH": f"{copy}:{tmp_path}"}, executable=any_python) == plain
    assert plain.rstrip(")").endswith("7") == bool(own)  # Python 2 prints a tuple.


def test_watched_modules_keep_their_own_loader(python):
    script = f"""
{PROVIDER}
import asyncio, opentelemetry.sdk.trace as sdk
print({{type(it).__name__ for m in (asyncio, sdk) for it in (m.__loader__, m.__spec__.loader)}})
"""
    assert python("-c", script) == "{'SourceFileLoader'}"


def test_nothing_is_published_without_a_provider(python):
    assert python("-c", f"import opentelemetry.sdk.trace; {SAY_IF_PUBLISHED}") == "False"
    assert python("-c", f"{PROVIDER}; {SAY_IF_PUBLISHED}") == "True"


def test_gives_way_to_another_publisher(python):
    other = "import mmap, os; fd = os.memfd_create('OTEL_CTX'); os.truncate(fd, 32); held = mmap.mmap(fd, 32)"
    assert python("-c", f"{other}; {PROVIDER}; {SAY_IF_PUBLISHED}") == "False"


@pytest.mark.parametrize("broken", ["native.so", "hooks.py", "providers.py", "__init__.py"])
def test_a_broken_copy_leaves_the_application_alone(python, copy, broken):
    (copy / "_otel_lens_publisher" / broken).write_text("not what it should be")
    script = f"{PROVIDER}; provider.get_tracer('t').start_span('s').end(); {SAY_IF_PUBLISHED}"
    assert python("-c", script, env={"PYTHONPATH": str(copy)}) == "False"
