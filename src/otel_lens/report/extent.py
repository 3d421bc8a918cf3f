"""The hosts and the time that a report covers, which decide how much a verdict's heading must say."""

import time

from otel_lens.model import Workload
from otel_lens.semconv.resource import HOST_NAME

MOST_HOSTS = 5
#: Over a shorter time, the time of day is enough.
_DATED_NS = 12 * 3600 * 10**9


class Extent:
    def __init__(self) -> None:
        #: One more than `MOST_HOSTS` at most.
        self.hosts: set[str] = set()
        self._first_ns, self._last_ns = 2**64, 0

    def add(self, workload: Workload, time_ns: int) -> None:
        if len(self.hosts) <= MOST_HOSTS and (host := workload.resource.get(HOST_NAME)):
            self.hosts.add(host)
        if time_ns < self._first_ns:
            self._first_ns = time_ns
        if time_ns > self._last_ns:
            self._last_ns = time_ns

    def clock(self, time_ns: int) -> str:
        day = "%Y-%m-%d " if self._last_ns - self._first_ns >= _DATED_NS else ""
        return time.strftime(f"{day}%H:%M:%S", time.localtime(time_ns // 10**9))

    def host(self, workload: Workload) -> str:
        """Empty unless there are others to tell it from."""
        return workload.resource.get(HOST_NAME, "") if len(self.hosts) > 1 else ""
