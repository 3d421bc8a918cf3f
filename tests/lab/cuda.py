"""CUDA without a GPU: stand-ins that simulate one, and NVIDIA's real libraries."""

import os
import shutil
import textwrap
from pathlib import Path

from lab import compile, watching


def stand_ins(folder):
    """Puts private copies of the stand-in driver and NCCL in a folder. Returns an environment in which the
    loader finds them, and in which they keep their GPUs (see programs/libcuda.h) in that folder too."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in (("libcuda.so.1", "libcuda.c"), ("libnccl.so.2", "libnccl.c")):
        shutil.copy(compile.library(name, source, f"-Wl,-soname,{name}"), folder)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder), "LENS_TEST_GPUS": str(folder / "gpus")}


def python(code, *arguments):
    """The command that runs this code, with `Driver` and `Nccl` of programs/cuda_driver.py at hand."""
    head = f"import sys; sys.path.append({str(compile.PROGRAMS)!r}); from cuda_driver import Driver, Nccl\n"
    return watching.python(head + textwrap.dedent(code), *arguments)
