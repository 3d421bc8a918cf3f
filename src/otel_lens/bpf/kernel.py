"""Everything that the agent holds in the kernel: maps, programs and their attachments."""

import contextlib
import ctypes
import errno
import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from otel_lens.bpf import attach, bcc, host
from otel_lens.bpf.libbpf import library
from otel_lens.bpf.maps import Barrier, Map, Ring
from otel_lens.bpf.objects import ProbeObject, Program
from otel_lens.model import LensError

#: The place of `recursion_misses` among the 64-bit words of bpf_prog_info.
_RECURSION_MISSES = 26


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise host.refusal(what, error) from None


class Kernel:
    def __init__(self, loader: str) -> None:
        library()
        host.require_privileges()
        if loader == "bcc":
            bcc.compiler()
        else:
            host.require_btf()
        self._load = bcc.load if loader == "bcc" else ProbeObject.load
        self._held = contextlib.ExitStack()
        self._attached: dict[str, list[int]] = defaultdict(list)
        self.maps: dict[str, Map] = {}
        self.core = self.open("scope")
        self.state = self.maps["state"].mapped()
        with explained("the agent's maps"):
            self.barrier = self._held.enter_context(contextlib.closing(Barrier()))
            self.notices = self._held.enter_context(contextlib.closing(Ring(self.maps["notices"])))

    def close(self) -> None:
        self._held.close()

    def open(self, name: str) -> ProbeObject:
        """Reads a compiled probe, and creates those of its maps that no other probe has."""
        probe = self._held.enter_context(contextlib.closing(ProbeObject(name)))
        for map_name in probe.map_names:
            if map_name not in self.maps:
                with explained(f"the map `{map_name}`"):
                    created = Map(probe.map_spec(map_name))
                self.maps[map_name] = self._held.enter_context(contextlib.closing(created))
        return probe

    def start(self, probe: ProbeObject, optional: Collection[str] = ()) -> list[LensError]:
        """Attaches a probe's hooks in the order of its source: all of them or, with an error, none. Those
        named in `optional` are attached together or not at all; if not, the reason is returned."""
        missing = []
        programs = probe.programs
        if not attach.has_kprobes() and any(program.kind == "kprobe" for program in programs):
            programs = [program for program in programs if program.target not in optional]
            missing.append(LensError("This kernel has no kprobes", "Use one built with CONFIG_KPROBE_EVENTS"))
        with explained(f"the {probe.name} probe"):
            loaded = self._load(probe, programs, self.maps)
        for fd in loaded.values():
            self._held.callback(os.close, fd)

        self._attach(probe, {program: fd for program, fd in loaded.items() if program.target not in optional})
        try:
            self._attach(probe, {program: fd for program, fd in loaded.items() if program.target in optional})
        except LensError as error:
            missing.append(error)
        return missing

    def missed(self) -> dict[str, int]:
        """By probe, how often the kernel skipped a program because it was already running on that CPU."""
        info = (ctypes.c_uint64 * (_RECURSION_MISSES + 1))()
        totals: dict[str, int] = defaultdict(int)
        for name, fds in self._attached.items():
            for fd in fds:
                ctypes.memset(info, 0, ctypes.sizeof(info))
                library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(ctypes.sizeof(info))))
                totals[name] += info[_RECURSION_MISSES]
        return totals

    def _attach(self, probe: ProbeObject, loaded: dict[Program, int]) -> None:
        hooks: dict[tuple[str, str], list[int]] = defaultdict(list)
        for program, fd in loaded.items():
            hooks[program.kind, program.target].append(fd)
        with contextlib.ExitStack() as links:
            for (kind, target), variants in hooks.items():
                with explained(f"the hook `{target}`"):
                    links.callback(os.close, _attach_longest(kind, target, variants))
            self._held.enter_context(links.pop_all())
        self._attached[probe.name] += loaded.values()


def _attach_longest(kind: str, target: str, variants: list[int]) -> int:
    """The kernel refuses a program that reads more arguments than its tracepoint has."""
    if kind != "raw_tp":
        return attach.kprobe(variants[0], target, at_return=kind == "kretprobe")
    try:
        return attach.raw_tracepoint(variants[-1], target)
    except OSError as error:
        if error.errno != errno.EINVAL or len(variants) == 1:
            raise
    return _attach_longest(kind, target, variants[:-1])
