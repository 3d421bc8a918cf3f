"""The build numbers the signals, and objects from different numberings are never mixed."""

import contextlib
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from otel_lens.loader import Kernel, objects
from otel_lens.loader.objects import CORE, FOLDER, ProbeObject
from otel_lens.model import LensError

pytestmark = pytest.mark.system

BUILD = Path(__file__).parents[2] / "hatch_build.py"


@pytest.fixture
def tree(tmp_path):
    """The `bpf` folder of a copy of the checkout, with its compiled objects."""
    shutil.copy(BUILD, tmp_path)
    return shutil.copytree(FOLDER, tmp_path / "src/otel_lens/bpf")


def build(tree, name):
    command = [sys.executable, tree.parents[2] / BUILD.name, name]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_signal_has_its_own_number_in_all_its_objects():
    sources, checksums = runpy.run_path(BUILD)["probe_sources"](), set()
    assert next(iter(sources)) == CORE
    for number, own in enumerate(sources.values()):
        for source in own:
            with contextlib.closing(ProbeObject(source.name.removesuffix(".bpf.c"))) as probe:
                assert probe.number == number
                checksums.add(probe.numbering)
    assert len(checksums) == 1


def test_the_objects_of_deleted_sources_are_removed(tree):
    shutil.rmtree(tree / "file")
    assert build(tree, "context").returncode == 0
    assert not list(tree.glob("file*")) and (tree / "tcp.bpf.o").exists()


def test_too_many_signals_fail_the_build(tree):
    for number in range(32):
        (tree / f"zz{number:02}.bpf.c").write_text('#include "lens.h"\n')
    result = build(tree, "zz31")
    assert result.returncode and "too many signals" in result.stderr


def test_a_partly_rebuilt_tree_is_refused(tree, monkeypatch):
    (tree / "block.bpf.c").unlink()
    assert build(tree, "context").returncode == 0
    monkeypatch.setattr(objects, "FOLDER", tree)
    with contextlib.closing(Kernel("libbpf")) as kernel:
        kernel.open("tcp")
        with pytest.raises(LensError, match="from another build"):
            kernel.open("context")
