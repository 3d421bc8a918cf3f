"""The names of the GPU kernels that processes have looked up, by handle."""

import subprocess
import sys
from typing import Any

from otel_lens.model import Owner
from otel_lens.model.bounded import BoundedDict
from otel_lens.model.text import decode
from otel_lens.sensor.owners import Owners

MOST_KERNELS = 4096
LONGEST_NAME = 512

#: A short name can stand for gigabytes of template arguments, so a child with limits demangles them.
_DEMANGLER = f"""
import ctypes, resource, signal, sys
demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
demangle.restype = ctypes.c_char_p
resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))
signal.setitimer(signal.ITIMER_PROF, 0.25)
for name in sys.stdin.buffer.read().split(b"\\0"):
    sys.stdout.buffer.write((demangle(name, None, None, None) or name)[:{LONGEST_NAME}] + b"\\0")
    sys.stdout.flush()
"""

#: A process's pid and start time, and a kernel's handle.
_Key = tuple[int | None, int, int]


class KernelNames:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        #: The least recently used is first. A name is bytes until it has been demangled.
        self._names: BoundedDict[_Key, str | bytes] = BoundedDict(MOST_KERNELS)
        self._new = False

    def learn(self, notice: Any) -> None:
        """Notes the name in a notice or, if it has none, the name of the handle that it is an alias of."""
        owner = self._owners[notice.owner]
        key = owner.pid, owner.started, notice.handle
        self._names.pop(key, None)
        if name := notice.name or self._names.get((owner.pid, owner.started, notice.same_as)):
            self._names[key], self._new = name, True

    def demangle_new(self) -> None:
        """Demangles the names learnt since the last call, in one child process."""
        if self._new:
            self._new = False
            raw = dict.fromkeys(name for name in self._names.values() if isinstance(name, bytes))
            plain = _demangled([name for name in raw if name.startswith(b"_Z")])
            for key, name in list(self._names.items()):  # assigning every entry in turn keeps their order
                if isinstance(name, bytes):
                    name = sys.intern(decode(plain.get(name, name)[:LONGEST_NAME]))
                self._names[key] = name

    def get(self, owner: Owner, handle: int) -> str | None:
        """Returns the demangled name of a process's kernel, if it is known."""
        key = owner.pid, owner.started, handle
        if not isinstance(name := self._names.get(key), str):
            return None
        self._names.move_to_end(key)
        return name


def _demangled(names: list[bytes]) -> dict[bytes, bytes]:
    """Returns the demangled form of each name that the child finished in time, and none without libstdc++."""
    if not names:
        return {}
    command = [sys.executable, "-I", "-S", "-c", _DEMANGLER]
    try:
        output = subprocess.run(command, input=b"\0".join(names), capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(zip(names, output.split(b"\0")[:-1], strict=False))
