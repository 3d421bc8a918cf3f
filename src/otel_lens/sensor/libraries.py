"""Keeps a probe's uprobes on every copy of a library that watched processes use: once an inode, however many
containers share it, and no longer than it has a user."""

import contextlib
import logging
import mmap
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from otel_lens.model import LensError
from otel_lens.model.text import decode, printable
from otel_lens.sensor.probe import BpfProbe
from otel_lens.workload import elf, mappings, memfd
from otel_lens.workload.failure import ReadError

log = logging.getLogger(__name__)

#: For each program, where in a file it goes. They are attached in this order.
Offsets = Mapping[str, Sequence[int]]

MOST_LIBRARIES = 64
_SWEEP_S = 1.0
#: A mapping is announced as it begins, and on a busy host may not be there at the first look.
_SECOND_LOOK_S = 0.4
_MACHINES = {"x86_64": 62, "aarch64": 183}


def functions(file: BinaryIO, names: Iterable[str]) -> dict[str, int]:
    """The offsets of those that a library exports. Raises ReadError unless it is whole, is for this machine
    and has one of them."""
    parsed, size = elf.Elf(file), os.fstat(file.fileno()).st_size
    found = elf.function_offsets(file, names)
    if parsed.machine != _MACHINES[platform.machine()]:
        problem = "is for another architecture"
    elif any(code.offset + code.file_size > size for code in parsed.code):
        problem = "is truncated"
    elif not found:
        problem = "has no dynamic symbols for the functions to watch"
    elif not all(
        any(0 <= at - code.offset < code.file_size for code in parsed.code) for at in found.values()
    ):
        problem = "has a function outside its code"
    else:
        return found
    raise ReadError("elf_malformed", f"The file {problem}", "Reinstall the application's libraries")


@dataclass(eq=False)
class Library:
    file: BinaryIO
    version: tuple[int, int, int]
    offsets: Offsets = field(default_factory=dict)
    #: By program.
    links: dict[str, contextlib.ExitStack] = field(default_factory=dict)
    #: The devices and inodes that lists of mappings show for it: on overlayfs, one for each container.
    aliases: set[tuple[int, int]] = field(default_factory=set)
    users: dict[int, mappings.Mapping] = field(default_factory=dict)
    #: Forks that outlived those users. A process that inherits a mapping is not announced.
    inheritors: dict[int, mappings.Mapping] = field(default_factory=dict)
    used_at: float = field(default_factory=time.monotonic)
    pinned: bool = False


class Libraries:
    """Watches files whose names begin with `name` or one of `others`, of 8 bytes or more. `plan` says where
    in one the probe's programs go, or raises LensError to have it skipped. It is called outside the agent's
    loop."""

    #: The next process of a batch job is counted from its first call, if it comes this soon.
    linger_s = 10.0

    def __init__(
        self,
        probe: BpfProbe,
        name: bytes,
        plan: Callable[[BinaryIO], Offsets],
        others: Sequence[bytes] = (),
        *,
        limit: int = MOST_LIBRARIES,
    ) -> None:
        self._probe, self._shared, self._names, self._plan = probe, probe.shared, (name, *others), plan
        self._limit = limit
        self._lock, self._closed = threading.Lock(), False
        self._off: set[str] = set()
        self._said: set[str] = set()
        #: Replaced, never changed, so that any thread may read it. Skipped files are here, without links.
        self.known: tuple[Library, ...] = ()
        for one in self._names:
            self._shared.discovery.subscribe(one, self._look_twice)
        self._shared.held.callback(self._close)

    def users(self) -> set[int]:
        """The processes that loaded an attached copy. One that has exited may stay for a second."""
        return {pid for library in self.known if library.links for pid in list(library.users)}

    def notice(self, pid: int) -> None:
        """Counts a process among the users, although it only inherited its mapping."""
        self._shared.discovery.later(0, self._look, pid)

    def pin(self, soname: str, variables: Mapping[str, str]) -> None:
        """Attaches, until the agent ends, to the copy that the loader would find in that environment."""
        for path in filter(os.path.isfile, _search(soname, variables)):
            with contextlib.suppress(OSError):
                for library in self._adopt(open(path, "rb", buffering=0), path):  # noqa: SIM115
                    if library.links:
                        library.pinned = True
                        return

    def switch(self, program: str, on: bool) -> None:
        """Attaches or detaches one program, in the libraries to come as well. Any thread may call it."""
        with self._lock:
            (self._off.discard if on else self._off.add)(program)
            for library in self.known:
                if not on and program in library.links:
                    library.links.pop(program).close()
                elif on and library.links and _version(library.file) == library.version:
                    self._attach(library)

    def _attach(self, library: Library) -> None:
        for program, places in library.offsets.items():
            if program not in library.links and program not in self._off:
                library.links[program] = self._shared.kernel.attach_uprobes(
                    self._probe.object, library.file, {program: places}
                )

    def _look_twice(self, pid: int) -> None:
        if not self._look(pid):
            self._shared.discovery.later(_SECOND_LOOK_S, self._look, pid)

    def _look(self, pid: int) -> bool:
        self._drop_rewritten()
        try:
            mapped = self._mapped(pid)
            for alias, mapping in mapped.items():
                for library in self._adopt(mappings.open_file(pid, mapping), decode(mapping.path)):
                    library.aliases.add(alias)
                    library.users[pid] = mapping
        except ReadError as error:
            if error.reason != "process_gone":
                self._skip(f"The library of process {pid}", error, quietly=error.reason in self._said)
                self._said.add(error.reason)
            return True
        return bool(mapped)

    def _mapped(self, pid: int) -> dict[tuple[int, int], mappings.Mapping]:
        return {
            (mapping.device, mapping.inode): mapping
            for name in self._names
            for mapping in mappings.read(pid, b"/" + name)
            if os.path.basename(mapping.path).startswith(name)
        }

    def _adopt(self, file: BinaryIO, path: str) -> list[Library]:
        """The library that the file is. Snapshots of one file cannot be told apart, so there may be more."""
        with self._lock, contextlib.ExitStack() as unused:
            unused.enter_context(file)
            version = _version(file)
            alike = [library for library in self.known if library.version == version]
            if self._closed or (alike and _shares_inode(file, alike[0])):
                return alike
            if len(self.known) >= self._limit:
                self._shared.losses.add(self._probe.name, "libraries_full", lossy=True)
                return []
            library = Library(file, version)
            try:
                library.offsets = self._plan(file)
                self._attach(library)
            except LensError as error:
                _detach(library)
                self._skip(printable(path), error)
            unused.pop_all()
            self.known += (library,)
        self._shared.discovery.later(_SWEEP_S, self._sweep, 0)
        return [library]

    def _skip(self, what: str, error: LensError, *, quietly: bool = False) -> None:
        level = logging.DEBUG if quietly else logging.WARNING
        log.log(level, "%s is not watched by the %s probe. %s", what, self._probe.name, error)
        self._shared.losses.add(
            self._probe.name, error.reason if isinstance(error, ReadError) else "uprobe_refused"
        )

    def _sweep(self, _: int) -> None:
        if self.known:
            self._shared.discovery.later(_SWEEP_S, self._sweep, 0)
        self._drop_rewritten()
        for library in self.known:
            for holders in (library.users, library.inheritors):
                for pid, was in list(holders.items()):
                    if not os.path.lexists(was.link(pid)):
                        del holders[pid]
                        holders.update(self._holders(library, [pid]))
            if library.users or library.inheritors or library.pinned:
                library.used_at = time.monotonic()
            elif time.monotonic() - library.used_at >= self.linger_s:
                library.inheritors = self._holders(library, self._watched())
                if not library.inheritors:
                    self._release(library)

    def _holders(self, library: Library, pids: Iterable[int]) -> dict[int, mappings.Mapping]:
        found: dict[int, mappings.Mapping] = {}
        for pid in pids:
            with contextlib.suppress(ReadError):
                for alias, mapping in self._mapped(pid).items():
                    if alias in library.aliases:
                        found[pid] = mapping
        return found

    def _watched(self) -> set[int]:
        kernel = self._shared.kernel
        role = kernel.core.layouts.named("lens_role").ROLE_WATCHED
        inherited = {pid for pid, process in kernel.maps["processes"].items() if process.role == role}
        return inherited | self._shared.scope.running()

    def _drop_rewritten(self) -> None:
        """In a file that was overwritten in place, our offsets may lie inside instructions."""
        for library in self.known:
            if _version(library.file) != library.version:
                self._release(library)
                for pid in (*library.users, *library.inheritors):
                    self._shared.discovery.later(0, self._look, pid)

    def _release(self, library: Library) -> None:
        with self._lock:
            self.known = tuple(other for other in self.known if other is not library)
            _detach(library)
            library.file.close()

    def _close(self) -> None:
        self._closed = True
        with self._lock:  # one may be in the middle of being attached
            known = self.known
        for library in known:
            self._release(library)


def _search(soname: str, variables: Mapping[str, str]) -> list[str]:
    folders = filter(None, variables.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.join(folder, soname) for folder in folders]
    with contextlib.suppress(OSError):
        pattern = rb"(?<=\0)/[^\0]*/%s(?=\0)" % re.escape(soname.encode())
        paths += map(os.fsdecode, re.findall(pattern, Path("/etc/ld.so.cache").read_bytes()))
    return [*paths, f"/usr/lib/{platform.machine()}-linux-gnu/{soname}", f"/usr/lib64/{soname}"]


def _detach(library: Library) -> None:
    """Closing a link waits for the kernel's grace periods, which links closed at once share."""
    closers = [threading.Thread(target=link.close) for link in library.links.values()]
    library.links = {}
    for closer in closers:
        closer.start()
    for closer in closers:
        closer.join()


def _version(file: BinaryIO) -> tuple[int, int, int]:
    """What overlayfs passes through from the file beneath. It puts a layer's number above the inode's."""
    try:
        found = os.fstat(file.fileno())
    except OSError:  # such as a file server that has lost it
        return 0, 0, 0
    return found.st_ino & 0xFFFFFFFF, found.st_size, found.st_mtime_ns


def _shares_inode(file: BinaryIO, library: Library) -> bool:
    """The kernel does not say which inode lies beneath a file, but it writes breakpoints into every private
    mapping of that inode. A snapshot or a copied-up file looks the same to `stat`, and gets none."""
    at = next((places[0] for name, places in library.offsets.items() if name in library.links and places), 0)
    if not at:
        return True
    with (
        mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as mapped,
        memoryview(mapped) as view,
        open(memfd.create("page"), "r+b", buffering=0) as copy,
    ):
        copy.write(view[at : at + 4])  # if the file shrinks, the kernel's read fails where ours would crash
        return os.pread(copy.fileno(), 4, 0) != os.pread(file.fileno(), 4, at)
