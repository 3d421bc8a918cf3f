"""Reads the span log of the Python publisher. context/native/span_log.h defines its layout.

The writer is not trusted. The log is read with pread and never mapped, so nothing that the writer does
can raise SIGBUS here, and the ring adds nothing to the agent's resident memory.
"""

import fcntl
import functools
import os
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from otel_lens.model.errors import LensError
from otel_lens.timeline.span_log_layout import (
    CAPACITY,
    CURRENT,
    END,
    EXPLICIT_TIME,
    FLAGS_SHIFT,
    HEADER_FIELDS,
    KIND_MASK,
    KIND_SHIFT,
    MAGIC,
    NAME,
    RECORD_FIELDS,
    REMOTE_PARENT,
    START,
    TID_MASK,
    VERSION,
)
from otel_lens.workload import mappings, memfd
from otel_lens.workload.failure import not_permitted, process_gone


def struct_of(fields: dict[str, str], names: str) -> struct.Struct:
    """Returns a `Struct` that unpacks the named fields of a C struct, and skips its other fields.

    Callers unpack by position, so this raises unless the struct has those fields in that order.
    """
    wanted = names.split()
    if [name for name in fields if name in wanted] != wanted:
        raise ValueError(f"span_log.h does not have these fields in this order: {names}")
    codes = (code if name in wanted else f"{struct.calcsize('=' + code)}x" for name, code in fields.items())
    return struct.Struct("=" + "".join(codes))


HEADER = struct_of(HEADER_FIELDS, "magic version record_size capacity pid head service_name")
RECORD = struct_of(RECORD_FIELDS, "sequence tag time span_id parent_id trace_id start_unix end_unix")

#: Part of the path that /proc/PID/maps shows for a span log.
LABEL = b"memfd:" + NAME
#: A log that claims more records than our publisher's holds is refused.
MAX_CAPACITY = CAPACITY
MAX_DESCRIPTORS = 4096
MAX_HANDOVERS = 256

_PATH = f"/{LABEL.decode()} (deleted)"
_NO_SPAN = bytes(8)
_CREDENTIALS = struct.Struct("iII")


SpanLogDropReason = Literal["span_log_lost", "span_log_torn", "span_log_version", "span_log_malformed"]


class SpanCurrent(NamedTuple):
    """From `time` (boot time, ns), the thread works for this span. `tid` is in the writer's PID namespace."""

    time: int
    tid: int
    span_id: bytes | None


class SpanStarted(NamedTuple):
    """A span has started. `explicit_time` says that the application supplied the start time."""

    time: int
    tid: int
    trace_id: bytes
    span_id: bytes
    parent_id: bytes | None
    remote_parent: bool
    start_unix: int
    explicit_time: bool


class SpanEnded(NamedTuple):
    """A span has ended. `explicit_time` says that the application supplied the end time."""

    time: int
    tid: int
    trace_id: bytes
    span_id: bytes
    parent_id: bytes | None
    remote_parent: bool
    start_unix: int
    end_unix: int
    explicit_time: bool


LogRecord = SpanCurrent | SpanStarted | SpanEnded


class Drained(NamedTuple):
    """The records that were read, and how many were dropped, by reason.

    If any were dropped, what earlier records said about threads and open spans may be out of date.
    """

    records: list[LogRecord]
    dropped: Counter[SpanLogDropReason]


class SpanLogError(LensError):
    """A log cannot be used. `reason` labels the drop counter."""

    def __init__(self, reason: SpanLogDropReason, problem: str) -> None:
        super().__init__(
            f"The application's span log {problem}",
            "Give the application the publisher from the agent's release of otel-lens",
        )
        self.reason = reason


class SpanLog:
    """One process's span log, which can still be read after that process has exited.

    It takes ownership of `fd`, and closes it if it raises `SpanLogError`. With `missed_is_lost`, records that
    were overwritten before the log was opened count as dropped.
    """

    def __init__(self, fd: int, *, missed_is_lost: bool = True) -> None:
        self._fd = fd
        try:
            self._capacity, self.pid, head = self._check()
        except SpanLogError:
            os.close(fd)
            raise
        #: Identifies the log, so that one that is both handed over and found is read only once.
        self.inode = os.fstat(fd).st_ino
        self._next: int = 0 if missed_is_lost else max(0, head + 1 - self._capacity)

    def _check(self) -> tuple[int, int, int]:
        """Validates the file and its header, and returns the capacity, the writer's pid and the head."""
        try:
            sealed = _is_memfd(self._fd) and fcntl.fcntl(self._fd, memfd.GET_SEALS) & memfd.SEAL_SHRINK
            header = os.pread(self._fd, HEADER.size, 0) if sealed else b""
        except OSError:
            header = b""
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise SpanLogError("span_log_malformed", "is not a sealed memfd with a header")
        _, version, record_size, capacity, pid, head, _ = HEADER.unpack(header)
        if version != VERSION:
            raise SpanLogError("span_log_version", f"has version {version}, not {VERSION}")
        room = (os.fstat(self._fd).st_size - HEADER.size) // RECORD.size
        if record_size != RECORD.size or not 0 < capacity <= min(room, MAX_CAPACITY):
            raise SpanLogError("span_log_malformed", "has impossible sizes")
        return capacity, pid, head

    def _head_and_name(self) -> tuple[int, bytes]:
        *_, head, name = HEADER.unpack(os.pread(self._fd, HEADER.size, 0))
        return head, name

    def service_name(self) -> str:
        return self._head_and_name()[1].partition(b"\0")[0].decode(errors="replace")

    def drain(self, sieve: Callable[[memoryview], Iterable[int]] | None = None) -> Drained:
        """Returns the records written since the last call, oldest first: at most `MAX_CAPACITY` of them.

        `sieve` is called with their bytes, and returns the indexes of those that are worth parsing.
        """
        dropped: Counter[SpanLogDropReason] = Counter()
        head = self._head_and_name()[0]
        if head < self._next:
            dropped["span_log_malformed"] = 1
            self._next = head
        first = max(self._next, head - self._capacity)
        data = self._copy(first, head - first)
        # The writer may have wrapped around meanwhile, and may be in the middle of one more record.
        whole = min(head, max(first, self._head_and_name()[0] + 1 - self._capacity))
        dropped["span_log_lost"] = first - self._next
        dropped["span_log_torn"] = whole - first
        self._next = head
        intact = memoryview(data)[(whole - first) * RECORD.size :]
        records = _parse(intact, whole, sieve(intact) if sieve else range(head - whole), dropped)
        return Drained(records, +dropped)

    def _copy(self, first: int, count: int) -> bytes:
        """Returns the bytes of `count` records from number `first`, across the end of the ring if need be."""
        slot = first % self._capacity
        before_wrap = min(count, self._capacity - slot)
        data = os.pread(self._fd, before_wrap * RECORD.size, HEADER.size + slot * RECORD.size)
        return data + os.pread(self._fd, (count - before_wrap) * RECORD.size, HEADER.size)

    def close(self) -> None:
        os.close(self._fd)


def _parse(
    data: memoryview, first: int, places: Iterable[int], dropped: Counter[SpanLogDropReason]
) -> list[LogRecord]:
    """Returns the records at the indexes `places` of `data`, and counts the invalid ones in `dropped`.

    `first` is the number in the log of the first record in `data`.
    """
    records: list[LogRecord] = []
    add, new = records.append, tuple.__new__  # A named tuple's own constructor doubles the cost of a record.
    for place in places:
        sequence, tag, time, span, parent, trace, start, end = RECORD.unpack_from(data, place * RECORD.size)
        kind, tid = tag >> KIND_SHIFT & KIND_MASK, tag & TID_MASK
        if sequence != (first + place + 1) & 0xFFFFFFFF:
            dropped["span_log_torn"] += 1
        elif kind == CURRENT:
            add(new(SpanCurrent, (time, tid, None if span == _NO_SPAN else span)))
        elif kind not in (START, END):
            dropped["span_log_version"] += 1
        elif span == _NO_SPAN:
            dropped["span_log_malformed"] += 1
        else:
            parent = None if parent == _NO_SPAN else parent
            flags = tag >> FLAGS_SHIFT
            remote, explicit = flags & REMOTE_PARENT != 0, flags & EXPLICIT_TIME != 0
            if kind == START:
                add(new(SpanStarted, (time, tid, trace, span, parent, remote, start, explicit)))
            else:
                add(new(SpanEnded, (time, tid, trace, span, parent, remote, start, end, explicit)))
    return records


def _mount_id(fd: int) -> str:
    with open(f"/proc/self/fdinfo/{fd}", errors="replace") as info:
        return next(line for line in info if line.startswith("mnt_id:"))


@functools.cache
def _memfd_mount_id() -> str:
    with open(memfd.create("sample"), "rb") as sample:
        return _mount_id(sample.fileno())


def _is_memfd(fd: int) -> bool:
    """Returns whether a descriptor is a memfd, without asking its filesystem, which might never answer."""
    return _mount_id(fd) == _memfd_mount_id()


def _links(pid: int) -> Iterator[str]:
    """Yields the links in /proc through which the process's log might be opened."""
    with os.scandir(f"/proc/{pid}/fd") as entries:
        yield from (entry.path for entry in islice(entries, MAX_DESCRIPTORS))
    # A daemon may have closed the descriptor. This way needs CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
    for mapping in mappings.read(pid):
        if LABEL in mapping.path:
            yield mapping.link(pid)


def _open(link: str) -> int | None:
    """Returns a descriptor for the log behind a link, or None if the link leads to anything else."""
    try:
        if os.readlink(link) != _PATH:
            return None
        handle = os.open(link, os.O_PATH)
    except FileNotFoundError:
        return None
    try:
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK) if _is_memfd(handle) else None
    except BlockingIOError:  # The process holds a lease on it.
        return None
    finally:
        os.close(handle)


def find(pid: int) -> SpanLog | None:
    """Opens a running process's log at its oldest record, or returns None if it has none.

    The publisher makes its log before its process context, so one call after that context appears is enough.
    Raises `ReadError` or `SpanLogError`.
    """
    try:
        fd = next((fd for link in _links(pid) if (fd := _open(link)) is not None), None)
    except (FileNotFoundError, ProcessLookupError):
        raise process_gone(pid) from None
    except PermissionError:
        raise not_permitted(pid) from None
    return None if fd is None else SpanLog(fd, missed_is_lost=False)


class ReceivedLog(NamedTuple):
    """A log that a process sent to the `Handover` socket, with the pid and uid that the kernel reports.

    `pid` is in our PID namespace, and is 0 if the sender has none there.
    """

    pid: int
    uid: int
    log: SpanLog


class Handover:
    """Receives the logs of processes started with `context.environment(env, handover.name)`.

    A log waits in the socket's backlog, after its writer's exit too. Any process in this network
    namespace can connect, so the caller keeps only the logs of processes that it watches.
    """

    def __init__(self) -> None:
        self.name = f"otel-lens-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self._awaiting_fd: list[socket.socket] = []

    def fileno(self) -> int:
        return self._listener.fileno()

    def receive(self) -> tuple[list[ReceivedLog], Counter[SpanLogDropReason]]:
        """Returns the logs that have arrived, and how many were dropped, by reason. It never blocks.

        It accepts at most `MAX_HANDOVERS` connections a call, so call it again while it returns any logs.
        """
        handed: list[ReceivedLog] = []
        dropped: Counter[SpanLogDropReason] = Counter()
        peers, self._awaiting_fd = [*self._awaiting_fd, *islice(self._accept(), MAX_HANDOVERS)], []
        for peer in peers:
            try:
                handed.append(_take(peer))
            except BlockingIOError:  # It has connected, and is about to send.
                self._awaiting_fd.append(peer)
                continue
            except SpanLogError as error:
                dropped[error.reason] += 1
            except OSError:
                dropped["span_log_lost"] += 1
            peer.close()
        while len(self._awaiting_fd) > MAX_HANDOVERS:
            self._awaiting_fd.pop(0).close()
            dropped["span_log_lost"] += 1
        return handed, dropped

    def _accept(self) -> Iterator[socket.socket]:
        while True:
            try:
                peer, _ = self._listener.accept()
            except OSError:  # None is waiting, or we are out of descriptors and it can wait longer.
                return
            peer.setblocking(False)
            yield peer

    def close(self) -> None:
        for peer in [self._listener, *self._awaiting_fd]:
            peer.close()


def _take(peer: socket.socket) -> ReceivedLog:
    """Receives a log from a connection. Raises BlockingIOError if nothing has been sent yet."""
    pid, uid, _ = _CREDENTIALS.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    _, fds, _, _ = socket.recv_fds(peer, 1, 1)
    if not fds:
        raise SpanLogError("span_log_lost", "did not arrive")
    os.set_inheritable(fds[0], False)
    return ReceivedLog(pid, uid, SpanLog(fds[0]))
