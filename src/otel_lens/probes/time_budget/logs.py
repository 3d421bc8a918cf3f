"""The span logs of the watched processes: found, handed over, read and closed."""

import functools
import os
import struct
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass

from otel_lens.probes.shared.clock import boot_ns
from otel_lens.probes.shared.probe import Shared
from otel_lens.probes.time_budget.ledger import Ledger
from otel_lens.probes.time_budget.waits import NEVER
from otel_lens.workload import span_log
from otel_lens.workload.span_log import CURRENT, END, START, Handover, SpanLog, SpanLogError

#: Each takes a descriptor.
MOST_LOGS = 512
_PROBE = "time_budget"
#: A record's tag, span, parent, start and end.
_GLANCE = struct.Struct("=4xI8x8s8s16xQQ")


def alive(pid: int) -> bool:
    """A zombie is not."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:
        pass
    return True


class Sieve:
    """Passes over the spans that are too short for a budget and are part of none, which are nearly all."""

    def __init__(self, shortest_ns: int) -> None:
        self._shortest_ns = shortest_ns
        self._busy_threads: set[int] = set()

    def __call__(self, known: Container[bytes], records: memoryview) -> Iterator[int]:
        rows = list(_GLANCE.iter_unpack(records))
        shortest, busy, kept = self._shortest_ns, self._busy_threads, set()
        short = {span for _, span, _, start, end in rows if end and end - start <= shortest}
        for number, (tag, span, parent, _, _) in enumerate(rows):
            kind = tag >> 24 & 15
            if kind == CURRENT:  # so the tag is the same for all of one thread's
                if span in kept or span in known:
                    busy.add(tag)
                    yield number
                elif tag in busy:
                    busy.remove(tag)
                    yield number
            elif kind == START:
                if span not in short or parent in kept or parent in known:
                    kept.add(span)
                    yield number
            elif kind != END or span not in short or span in kept or span in known:
                yield number


@dataclass
class Process:
    pid: int
    log: SpanLog
    ledger: Ledger
    sieve: Sieve
    service: str = ""
    makes_spans: bool = False
    #: It has exited, or become another program, and the whole of its log has been read.
    over: bool = False


class Logs:
    def __init__(self, shared: Shared, shortest_ns: int) -> None:
        self._shared, self._shortest_ns = shared, shortest_ns
        self._found: deque[tuple[int, SpanLog, int]] = deque()
        self._handover: Handover | None = None
        #: By the log's inode, oldest first.
        self.processes: dict[int, Process] = {}

    def close(self) -> None:
        for log in [*(process.log for process in self.processes.values()), *(f[1] for f in self._found)]:
            log.close()
        if self._handover:
            self._handover.close()

    def handover_name(self) -> str:
        self._handover = self._handover or Handover()
        return self._handover.name

    def find(self, pid: int) -> None:
        """For the thread of `Discovery`."""
        try:
            if len(self._found) >= MOST_LOGS:
                self._shared.losses.add(_PROBE, "span_logs_full")
            elif log := span_log.find(pid):
                self._found.append((pid, log, self._correlated_since(pid)))
        except SpanLogError as error:
            self._shared.losses.add(_PROBE, error.reason)

    def gather(self) -> None:
        """Takes in the logs that have come since the last call, and names their services."""
        self._receive()
        while self._found:
            self._keep(*self._found.popleft())
        for process in self.processes.values():
            if not process.service:
                process.service = process.log.service_name()
                self._shared.owners.name_service(process.pid, process.service)

    def read(self) -> None:
        latest = {process.pid: process for process in self.processes.values()}
        for process in self.processes.values():
            ledger = process.ledger
            process.over = latest[process.pid] is not process or not alive(process.pid)
            if ledger.watched_since == NEVER:
                ledger.watched_since = ledger.whole_since = self._correlated_since(process.pid)
            records, dropped = process.log.drain(functools.partial(process.sieve, ledger.spans))
            if dropped:
                ledger.forget()
            ledger.read(records)
            process.makes_spans |= bool(records)
            for reason, count in (*dropped.items(), ("open_spans_full", ledger.evicted)):
                if count:
                    self._shared.losses.add(_PROBE, reason, count)
            ledger.evicted = 0

    def close_finished(self) -> None:
        for inode, process in list(self.processes.items()):
            if process.over and not process.ledger.unsettled:
                self.processes.pop(inode).log.close()

    def _correlated_since(self, pid: int) -> int:
        if self._handover:  # `run` sees every thread from its first span
            return 0
        return boot_ns() if self._shared.kernel.maps["publishers"].get(pid) else NEVER

    def _receive(self) -> None:
        if not self._handover:
            return
        for _ in range(MOST_LOGS // span_log.MAX_HANDOVERS):
            handed, dropped = self._handover.receive()
            for reason, count in dropped.items():
                self._shared.losses.add(_PROBE, reason, count)
            if not handed:
                return
            self._shared.notices.read()  # a process may have arrived only just now
            for pid, _uid, log in handed:
                if pid and self._shared.owners.of_pid(pid):
                    self._keep(pid, log, 0)
                else:
                    log.close()

    def _keep(self, pid: int, log: SpanLog, since: int) -> None:
        if log.inode in self.processes:
            log.close()
        elif len(self.processes) >= MOST_LOGS:
            log.close()
            self._shared.losses.add(_PROBE, "span_logs_full")
        else:
            ledger, sieve = Ledger(self._shortest_ns, since), Sieve(self._shortest_ns)
            self.processes[log.inode] = Process(pid, log, ledger, sieve)
