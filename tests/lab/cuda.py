"""CUDA without a GPU: stand-ins that simulate one, and NVIDIA's real libraries."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

from lab import cache, compile, watching

#: Each real library's conda-forge package, and its file there.
REAL = {
    "libcuda-575": ("cuda-compat-impl=575.57.08", "libcuda.so.575.57.08"),
    "libcuda-595": ("cuda-compat-impl=595.45.04", "libcuda.so.595.45.04"),
    "libnccl": ("nccl=2.32.3.1", "libnccl.so.2.32.3"),
    "libstdc++": ("libstdcxx=16.2.0", "libstdc++.so.6"),  # that NCCL needs a newer one than Debian's
}


def real(name):
    """The cache's copy of one of NVIDIA's libraries. They load without a GPU, and their calls then fail."""
    package, file = REAL[name]

    def fill(folder):
        root = folder / "conda"
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            ["micromamba", "create", *options, "-r", root, "-p", root / "env", package], check=True
        )
        shutil.copy(next((root / "env").rglob(file)), folder)
        shutil.rmtree(root)

    return cache.folder(package.replace("=", "-"), fill) / file


def built():
    """The stand-ins' folder in the cache: compiling takes long in a guest."""
    sources = [compile.PROGRAMS / name for name in ("libcuda.c", "libcuda.h", "libnccl.c")]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()

    def fill(folder):
        for name, source in (("libcuda.so.1", "libcuda.c"), ("libnccl.so.2", "libnccl.c")):
            shutil.copy(compile.library(name, source, f"-Wl,-soname,{name}"), folder)

    return cache.folder(f"cuda-stand-ins-{digest[:12]}", fill)


def stand_ins(folder):
    """Puts private copies of the stand-in driver and NCCL in a folder. Returns an environment in which the
    loader finds them, and in which they keep their GPUs (see programs/libcuda.h) in that folder too."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for library in built().iterdir():
        shutil.copy(library, folder)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder), "LENS_TEST_GPUS": str(folder / "gpus")}


def python(code, *arguments):
    """The command that runs this code, with `Driver` and `Nccl` of programs/cuda_driver.py at hand."""
    head = f"import sys; sys.path.append({str(compile.PROGRAMS)!r}); from cuda_driver import Driver, Nccl\n"
    return watching.python(head + textwrap.dedent(code), *arguments)


@contextlib.contextmanager
def running(watch, command, **options):
    """A watched process that prints a line when it is ready, and ends when its input does."""
    with watch.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout.readline()
            yield process
        except BaseException:
            process.kill()
            raise


def tell(process):
    """Lets it do its next step, and returns the line that it prints then."""
    print(file=process.stdin, flush=True)
    return process.stdout.readline()
