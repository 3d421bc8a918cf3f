import os
import subprocess
import sys
from pathlib import Path

import pytest

from otel_lens import context

APPS = Path(__file__).parent / "apps"


@pytest.fixture
def python():
    """Runs Python to its successful, silent end, by default as `otel-lens run` would. Returns its output."""

    def run(*arguments, env=None, executable=sys.executable):
        env = context.environment(os.environ) if env is None else env
        done = subprocess.run(
            [executable, *arguments], env=env, cwd=APPS, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.fixture
def application():
    """Starts a script that prints a line when it is ready, and exits when its input closes."""
    processes = []

    def start(script):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = context.environment(os.environ)
        processes.append(subprocess.Popen([sys.executable, "-c", script], env=env, cwd=APPS, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def pytest_generate_tests(metafunc):
    """`any_python` is this interpreter and each one of pyenv's. `sdk_python` is those that run our SDK."""
    found = {sys.version_info[:2]: sys.executable}
    for path in sorted(Path.home().glob(".pyenv/versions/[23].*[0-9]/bin/python")):
        found.setdefault(tuple(map(int, path.parts[-3].split(".")[:2])), str(path))
    for name, oldest in (("any_python", (2, 7)), ("sdk_python", (3, 10))):
        if name in metafunc.fixturenames:
            chosen = {version: path for version, path in found.items() if version >= oldest}
            metafunc.parametrize(name, chosen.values(), ids=["{}.{}".format(*version) for version in chosen])
