"""The span logs of the watched processes: found, handed over, read and closed."""

from collections import deque
from dataclasses import dataclass

from otel_lens.sensor.clock import boot_ns
from otel_lens.sensor.probe import Shared
from otel_lens.timeline import span_log
from otel_lens.timeline.ledger import MOST_COPIES, Ledger, make_room
from otel_lens.timeline.process_checks import alive, clock_lead_ns, uses_our_library
from otel_lens.timeline.sieve import Sieve
from otel_lens.timeline.span_log import Handover, SpanLog, SpanLogError
from otel_lens.timeline.waits import NEVER

#: Each takes a descriptor.
MOST_LOGS = 512
#: Parsed in one tick, from all logs together: so many, and more for each span a second that may be sent.
MOST_RECORDS, RECORDS_A_SPAN = 20_000, 10


@dataclass
class LoggedProcess:
    pid: int
    log: SpanLog
    ledger: Ledger
    sieve: Sieve
    service: str = ""
    clock_lead_ns: int = 0
    #: It has exited, or become another program, and the whole of its log has been read.
    over: bool = False
    #: The records that passed the sieve in the last tick.
    load: int = 0

    def read(self, most_records: int, most_budgets: int) -> dict[str, int]:
        """Takes the newest records into the ledger. Returns what was dropped, by reason."""

        def newest(data: memoryview) -> list[int]:
            places = list(self.sieve(self.ledger.spans, most_budgets, data))
            self.load = len(places)
            return places[max(self.load - most_records, 0) :]

        records, dropped = self.log.drain(newest)
        excess = max(self.load - most_records, 0)
        if dropped or excess:
            self.ledger.forget()
        if self.clock_lead_ns:
            records = [record._replace(time=record.time - self.clock_lead_ns) for record in records]
        self.ledger.read(records)
        return dict([*dropped.items(), ("span_log_excess", excess), ("span_budget", self.sieve.refused)])


class Logs:
    def __init__(self, shared: Shared, probe: str, shortest_ns: int) -> None:
        """`probe` is the name under which drops are counted."""
        self._shared, self._probe, self._shortest_ns = shared, probe, shortest_ns
        self._found: deque[tuple[int, SpanLog, int, int]] = deque()
        self._saw_other_library = False
        self._handover: Handover | None = None
        #: By the log's inode, oldest first.
        self.processes: dict[int, LoggedProcess] = {}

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
                self._shared.losses.add(self._probe, "span_logs_full")
                return
            announced = self._shared.announcing.is_set() and uses_our_library(pid)
            lead_ns = clock_lead_ns(pid)
            # It is asked last, since a process that has exited gives false answers to the others.
            if alive(pid) and (log := span_log.find(pid)):
                self._saw_other_library |= not announced
                self._found.append((pid, log, 0 if announced else self._correlated_since(pid), lead_ns))
        except SpanLogError as error:
            self._shared.losses.add(self._probe, error.reason)

    def gather(self) -> None:
        """Takes in the logs that have come since the last call, and names their services."""
        self._receive()
        while self._found:
            pid, log, since, lead_ns = self._found.popleft()
            if self._handover and (handed := self.processes.get(log.inode)):
                presumed = handed.ledger.whole_since
                handed.ledger.whole_since = since if presumed == NEVER else max(presumed, since)
                handed.clock_lead_ns = lead_ns
            self._keep(pid, log, since, lead_ns)
        for process in self.processes.values():
            if not process.service:
                process.service = process.log.service_name()
                self._shared.owners.name_service(process.pid, process.service)

    def read(self) -> None:
        """The quiet go first, so that a flood in one process takes only what they leave."""
        latest = {process.pid: process for process in self.processes.values()}
        records_left = MOST_RECORDS + int(RECORDS_A_SPAN * self._shared.settings["spans.per_second"])
        copies_left = MOST_COPIES
        for process in sorted(self.processes.values(), key=lambda process: process.load):
            ledger = process.ledger
            process.over = latest[process.pid] is not process or not alive(process.pid)
            if ledger.whole_since == NEVER:
                ledger.whole_since = self._correlated_since(process.pid)
                ledger.watched_since = min(ledger.watched_since, ledger.whole_since)
            ledger.copies_left = copies_left
            for reason, count in process.read(records_left, self._shared.kernel.state.allowance).items():
                self._shared.losses.add(self._probe, reason, count)
            records_left, copies_left = max(records_left - process.load, 0), ledger.copies_left
        forgotten = make_room([process.ledger for process in self.processes.values()])
        self._shared.losses.add(self._probe, "open_spans_full", forgotten)

    def close_finished(self) -> None:
        for inode, process in list(self.processes.items()):
            if process.over and not process.ledger.unsettled:
                self.processes.pop(inode).log.close()

    def _correlated_since(self, pid: int) -> int:
        return boot_ns() if self._shared.kernel.maps["publishers"].get(pid) else NEVER

    def _receive(self) -> None:
        if not self._handover:
            return
        # Until `find` knows better. It never does of a process that exits at once.
        since = 0 if self._shared.announcing.is_set() and not self._saw_other_library else NEVER
        for _ in range(MOST_LOGS // span_log.MAX_HANDOVERS):
            handed, dropped = self._handover.receive()
            for reason, count in dropped.items():
                self._shared.losses.add(self._probe, reason, count)
            if not handed:
                return
            self._shared.notices.read()  # a process may have arrived only just now
            for pid, _uid, log in handed:
                if pid and self._shared.owners.of_pid(pid):
                    self._keep(pid, log, since, clock_lead_ns(pid))
                else:
                    log.close()

    def _keep(self, pid: int, log: SpanLog, since: int, lead_ns: int) -> None:
        if log.inode in self.processes:
            log.close()
        elif len(self.processes) >= MOST_LOGS:
            log.close()
            self._shared.losses.add(self._probe, "span_logs_full")
        else:
            ledger, sieve = (
                Ledger(self._shortest_ns, 0 if self._handover else since),
                Sieve(self._shortest_ns),
            )
            ledger.whole_since = since
            self.processes[log.inode] = LoggedProcess(pid, log, ledger, sieve, clock_lead_ns=lead_ns)
