"""The hosts and the time that a report covers, which decide how much a verdict's heading must say."""

import time

from otel_lens.model import Workload
from otel_lens.semconv.resource import HOST_NAME

MOST_HOSTS = 5
#: Times are shown with their date once a report covers this long.
_DATED_NS = 12 * 3600 * 10**9


class Extent:
    """Tracks the hosts, and the first and last times, of the records seen so far."""

    def __init__(self) -> None:
        #: Holds up to `MOST_HOSTS` + 1 names. The extra one shows that there were too many to list.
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
        """Returns a time as local time of day, with its date if the report covers 12 hours or more."""
        day = "%Y-%m-%d " if self._last_ns - self._first_ns >= _DATED_NS else ""
        return time.strftime(f"{day}%H:%M:%S", time.localtime(time_ns // 10**9))

    def host(self, workload: Workload) -> str:
        """Returns the name of the workload's host, or "" if the report covers only one host."""
        return workload.resource.get(HOST_NAME, "") if len(self.hosts) > 1 else ""
