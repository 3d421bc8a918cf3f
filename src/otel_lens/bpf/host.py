"""What the host must offer, and why it refused when it did."""

import errno
import platform
import re
import resource
from pathlib import Path

from otel_lens.model import LensError

BTF = Path("/sys/kernel/btf/vmlinux")
_LOCKDOWN = Path("/sys/kernel/security/lockdown")
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 21, 38, 39


def require_privileges() -> None:
    held = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))[0], 16)
    if not (held >> _CAP_SYS_ADMIN & 1 or (held >> _CAP_BPF & 1 and held >> _CAP_PERFMON & 1)):
        raise LensError(
            "This process may not load eBPF probes", "Run it with sudo, or give it CAP_BPF and CAP_PERFMON"
        )


def require_btf() -> None:
    if not BTF.exists():
        raise LensError(
            f"This kernel has no BTF ({BTF} is missing)",
            "Use a kernel built with CONFIG_DEBUG_INFO_BTF, or install BCC and pass `--loader bcc`",
        )


def refusal(what: str, error: OSError) -> LensError:
    """The kernel's errors say little, so this looks for the real obstacle."""
    cause = f"The kernel refused {what} ({error.strerror})"
    if _LOCKDOWN.exists() and "[confidentiality]" in _LOCKDOWN.read_text():
        return LensError(f"{cause}: it is locked down for confidentiality", "Boot with lockdown=integrity")
    if error.errno == errno.EPERM:
        remedy = (
            "Run as the host's root: a user namespace, seccomp profile or security module may forbid bpf()"
        )
        if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
            remedy += ". Before Linux 5.11, also try `ulimit -l unlimited`"
        return LensError(cause, remedy)
    return LensError(
        cause, f"otel-lens needs Linux 5.10 or later, and this is {platform.release()}; --verbose says more"
    )
