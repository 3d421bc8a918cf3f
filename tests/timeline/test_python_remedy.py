"""What `check --pid` advises for a Python process makes it publish, however it was started."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from lab import lens, users

from otel_lens import context
from otel_lens.model import LensError
from otel_lens.timeline import correlation

pytestmark = pytest.mark.system

INSTRUMENT = Path(sys.executable).with_name("opentelemetry-instrument")
NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
WAIT = "import os, sys; print(os.getpid()); sys.stdout.flush(); sys.stdin.read()"
TRACED = f"from opentelemetry.sdk.trace import TracerProvider; provider = TracerProvider(); {WAIT}"


@pytest.fixture(scope="module")
def place():
    """Users, and a Python that has the libraries but not otel-lens."""
    with users.made() as made:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", made.folder / "venv"], check=True)
        (packages,) = made.folder.glob("venv/lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "otel_lens" not in entry.name:
                (packages / entry.name).symlink_to(entry)
        made.python = made.folder / "venv/bin/python"
        yield made


def advice(*command, **variables):
    """Returns the remedy for the process that the command starts, or None if it publishes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | NO_EXPORT | variables, **pipes) as process:
        try:
            return correlation.explain(int(process.stdout.readline()))[1]
        except LensError as error:
            return error.remedy


def with_setting(remedy, folder=None):
    """Returns a prefix that makes the setting in the remedy, as a shell would."""
    (setting,) = re.findall("`(PYTHONPATH=.*?)`", remedy)
    return "sh", "-c", f'{setting.replace("FOLDER", str(folder))} exec "$@"', "sh"


def test_under_opentelemetry_instrument(place, netns):
    command = INSTRUMENT, place.python, "-c", TRACED
    remedy = advice(*command)
    assert "opentelemetry-instrument`" not in remedy and "`otel-lens run --`" in remedy
    assert advice(*with_setting(remedy), *command) is None
    assert advice(lens.COMMAND, "run", "--probes", "tcp", "--", *command) is None


def test_with_a_sitecustomize_of_its_own_that_hides_ours(place, tmp_path):
    (tmp_path / "sitecustomize.py").touch()
    command, path = (place.python, "-c", TRACED), f"{tmp_path}:{context.FOLDER}"
    assert advice(*with_setting(advice(*command, PYTHONPATH=path)), *command, PYTHONPATH=path) is None


def test_with_options_that_isolate_it(place):
    remedy = advice(place.python, "-W", "ignore::ImportWarning", "-uIc", TRACED, "-S")
    assert "without Python's -I, and" in remedy
    assert advice(*with_setting(remedy), place.python, "-uc", TRACED) is None


@pytest.mark.parametrize(
    "obstacle", ["mount -t tmpfs none $0", "mount --bind $1 $0"], ids=["absent", "closed"]
)
def test_in_a_container_or_as_a_user_without_our_folder(place, tmp_path, obstacle):
    (closed := shutil.copytree(context.FOLDER, tmp_path / "closed")).chmod(0o700)
    hidden = "unshare", "--mount", "sh", "-c", f'{obstacle} && shift && exec "$@"', context.FOLDER, closed
    command = *hidden, *place.alice, place.python, "-c", TRACED
    remedy = advice(*command)
    assert f"copy {context.FOLDER} to a FOLDER" in remedy and "otel-lens run" not in remedy
    copy = shutil.copytree(context.FOLDER, place.folder / tmp_path.name)
    assert advice(*with_setting(remedy, copy), *command) is None


@pytest.mark.extended
def test_under_run_behind_a_static_launcher(place, tmp_path, netns, monkeypatch):
    (tmp_path / "app.py").write_text(TRACED)
    (tmp_path / "start").write_text(f"{place.python} app.py")
    monkeypatch.chdir(tmp_path)
    command = lens.COMMAND, "run", "--probes", "tcp", "--", "busybox", "sh", "start"
    remedy = advice(*command)
    assert "otel-lens run" not in remedy
    assert advice(*with_setting(remedy), *command) is None


def test_with_the_publisher_but_no_provider(place):
    remedy = advice(INSTRUMENT, place.python, "-c", WAIT, PYTHONPATH=str(context.FOLDER))
    assert remedy.startswith("It has the publisher") and "opentelemetry-distro" in remedy


def test_a_python_that_is_too_old(tmp_path):
    old = shutil.copy("/bin/sh", tmp_path / "python3.8")
    assert advice(old, "-c", "echo $$; read line").startswith("Run it on CPython 3.9")
