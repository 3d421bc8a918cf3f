"""The second loader: BCC compiles a probe's C on the host, against the kernel's headers, so needs no BTF.

It calls BCC's C library. The `bcc` Python module belongs to the distribution's Python, and no venv sees it.
"""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p

from otel_lens.loader import attach
from otel_lens.loader.libbpf import libc
from otel_lens.loader.maps import Map
from otel_lens.loader.objects import FOLDER, ProbeObject, Program
from otel_lens.model import LensError


@functools.cache
def compiler() -> ctypes.CDLL:
    """Returns BCC's C library. Raises LensError if it is not installed."""
    try:
        bcc = ctypes.CDLL("libbcc.so.0")
    except OSError as error:
        raise LensError(
            f"BCC cannot be loaded ({error})", "Install it: `apt install libbpfcc` or `dnf install bcc`"
        ) from None
    bcc.bpf_module_create_c_from_string.argtypes = (c_char_p, c_uint, c_void_p, c_int, c_bool, c_char_p)
    bcc.bpf_function_start.argtypes = bcc.bpf_function_size.argtypes = (c_void_p, c_char_p)
    bcc.bpf_module_destroy.argtypes = (c_void_p,)
    bcc.bpf_module_create_c_from_string.restype = bcc.bpf_function_start.restype = c_void_p
    bcc.bpf_function_size.restype = c_size_t
    return bcc


def load(probe: ProbeObject, programs: Collection[Program], maps: Mapping[str, Map]) -> dict[Program, int]:
    """Compiles a probe's source and loads these programs. Returns their descriptors, for the caller to close.

    The prebuilt object still supplies the probe's number, its maps and the names of its programs.
    """
    # BCC finds programs only in the main file, and rewrites the C there. So that file holds only a one-line
    # wrapper for each.
    source = next(FOLDER.rglob(f"{probe.name}.bpf.c"), FOLDER / f"{probe.name}.bpf.c").relative_to(FOLDER)
    text = f'#include "{source}"\n' + "".join(
        f"int {program.name}(void *ctx) {{ return lens_program_{program.name}(ctx); }}\n"
        for program in programs
    )
    flags = [
        f"-I{FOLDER}",
        "-w",
        "-DLENS_BCC",
        f"-DLENS_ARCH_{platform.machine()}",
        f"-DLENS_PROBE={probe.number}",
    ]
    flags += [f"-DLENS_FD_{name}={maps[name].fd}" for name in probe.map_names]
    arguments = (c_char_p * len(flags))(*map(os.fsencode, flags))
    with _stdout_on_stderr():
        module = compiler().bpf_module_create_c_from_string(
            text.encode(), 0, arguments, len(flags), False, None
        )
    if not module:
        raise LensError(
            f"BCC, the loader for kernels with no BTF, could not compile the {probe.name} probe",
            f"Install the headers of kernel {platform.release()}, or name their folder in BCC_KERNEL_SOURCE",
        )
    try:
        return {program: _load(module, program) for program in programs}
    finally:
        compiler().bpf_module_destroy(module)


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Sends stdout to stderr meanwhile. BCC prints errors on stdout, which is for `run`'s command or for
    JSON.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # either may be closed
            undo.callback(os.close, stdout := os.dup(1))
            undo.callback(os.dup2, stdout, 1)
            undo.callback(libc.fflush, None)
            os.dup2(2, 1)
        yield


def _load(module: int, program: Program) -> int:
    name = program.name.encode()
    code = compiler().bpf_function_start(module, name)
    instructions = compiler().bpf_function_size(module, name) // 8
    kind = attach.RAW_TRACEPOINT_PROGRAM if program.kind == "raw_tp" else attach.KPROBE_PROGRAM
    return attach.load_program(kind, program.name, code, instructions, program.attach_type)
