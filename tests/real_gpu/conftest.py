import importlib.util
import os
import subprocess
import sys

import pytest
from lab import lens


def otel_lens(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "otel_lens", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.fixture(scope="session", autouse=True)
def _asked_for():
    """Once asked for, a missing GPU is a failure."""
    if "LENS_TEST_REAL_GPU" not in os.environ:
        pytest.skip("`make gpu-check` runs these, on a machine with an NVIDIA GPU")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """`otel-lens run`, which returns the recording."""
    trial = otel_lens("run", "--probes", "cuda", "--", "true")
    if trial.returncode:
        pytest.fail(f"NOT CHECKED: this machine refuses the cuda probe. {trial.stderr}", pytrace=False)
    assert importlib.util.find_spec("torch"), f"{sys.executable} has no PyTorch: set PYTHON to one that has"

    def watched(command, probes="cuda,gpu"):
        output = tmp_path_factory.mktemp("run") / "recording.jsonl"
        result = otel_lens("run", "--probes", probes, "--output", output, "--", *command)
        assert result.returncode == 0, result.stderr
        return lens.Recording(output, result)

    return watched
