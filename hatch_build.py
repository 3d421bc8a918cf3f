"""Compile the probes when the package is built. By hand, it rebuilds all, or the probe named."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "src" / "otel_lens"
PUBLISHER = "context/bootstrap/_otel_lens_publisher/native.so"
ARCH = platform.machine()


def compile_c(source: Path, output: Path, *flags: str) -> None:
    scratch = output.with_name(f".{os.getpid()}.{output.name}")
    zig = [sys.executable, "-m", "ziglang", "cc", "-O2", "-Wall", "-Werror", "-fno-sanitize=all"]
    subprocess.run([*zig, *flags, str(source), "-o", str(scratch)], check=True)
    scratch.replace(output)


def build_probes(names: str = "*", arch: str = ARCH, into: Path = PACKAGE) -> None:
    for source in sorted(PACKAGE.glob(f"bpf/{names}.bpf.c")):
        # Instruction set v2 has none of the atomics that kernels before 5.12 refuse.
        flags = ["-target", "bpfel-freestanding", "-mcpu=v2", "-g", "-c", f"-DLENS_ARCH_{arch}"]
        compile_c(source, into / "bpf" / f"{source.stem}.o", *flags)


def build_publisher(arch: str, into: Path) -> None:
    first, *others = sorted(PACKAGE.glob("context/native/*.c"))
    flags = ["-target", f"{arch}-linux-gnu.2.17", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE"]
    # TLSDESC is arm64's default. Before 2.40, glibc's x86-64 resolver for it clobbers vector registers.
    flags += ["-mtls-dialect=gnu2", "-mgeneral-regs-only"] if arch == "x86_64" else []
    compile_c(first, into / PUBLISHER, "-s", *flags, *map(str, others))


def build(arch: str = ARCH, into: Path = PACKAGE) -> None:
    build_publisher(arch, into)
    build_probes("*", arch, into)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build()
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{ARCH}"


if __name__ == "__main__":
    build_probes(sys.argv[1]) if sys.argv[1:] else build()
