"""Compiles the C programs in tests/programs, once a test run, into a temporary folder."""

import atexit
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).parent.parent / "programs"
GCC = ("gcc",)
ZIG = (sys.executable, "-m", "ziglang", "cc", "-fno-sanitize=all")


@functools.cache
def folder():
    path = Path(tempfile.mkdtemp(prefix="otel-lens-programs-"))
    path.chmod(0o755)
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


@functools.cache
def program(name, *arguments, compiler=GCC):
    """`arguments` are flags and sources, such as "publisher.c". One name stands for one build."""
    output = folder() / name
    assert not output.exists(), f"{name} was already built another way"
    command = [*compiler, "-O2", "-Wall", "-Werror", "-pthread", "-o", output, *arguments]
    subprocess.run(command, cwd=PROGRAMS, check=True)
    return output


def library(name, *arguments, compiler=GCC):
    return program(name, "-shared", "-fPIC", *arguments, compiler=compiler)
