"""Takes the return probes away while a process may throw a C++ exception through the library.

A return probe replaces the return address, where unwinding then stops, and the program ends as if it had no
`catch`. MPI is C, so only an error handler that the program supplies can throw.
"""

import functools
import logging
import os
from typing import Any

from otel_lens.sensor.libraries import Libraries
from otel_lens.sensor.probe import Shared
from otel_lens.workload import mappings

log = logging.getLogger(__name__)

#: The names that a file imports are near its beginning.
_MOST_READ = 16 << 20
_RECHECK_S = 1.0


class ExceptionGuard:
    """Inspects each new error handler, and detaches the return probes while one that may throw exists.

    All its methods but `notice` run on the discovery thread.
    """

    def __init__(self, shared: Shared, libraries: Libraries, control: Any) -> None:
        self._later, self._libraries, self._control = shared.discovery.later, libraries, control
        self._throwers: set[int] = set()

    def notice(self, handler: Any) -> None:
        self._later(0, functools.partial(self._look, handler.function), handler.pid)

    def _look(self, function: int, pid: int) -> None:
        if pid in self._throwers or not _may_throw(pid, function):
            return
        self._throwers.add(pid)
        if len(self._throwers) == 1:
            self._control.untimed = True
            self._libraries.switch("call_returned", False)
            self._later(_RECHECK_S, self._recheck, 0)
            log.warning(
                "Process %d has an MPI error handler that may throw a C++ exception, which a return probe "
                "would make fatal. Until it exits, MPI calls are counted but not timed.",
                pid,
            )

    def _recheck(self, _: int) -> None:
        self._throwers = {pid for pid in self._throwers if os.path.exists(f"/proc/{pid}")}
        if self._throwers:
            self._later(_RECHECK_S, self._recheck, 0)
        else:
            self._libraries.switch("call_returned", True)
            self._control.untimed = False


def _may_throw(pid: int, function: int) -> bool:
    """Returns whether the file that holds a function imports the C++ runtime's `throw`."""
    for mapping in mappings.read(pid, b"/"):
        if mapping.start <= function < mapping.end:
            with mappings.open_file(pid, mapping) as file:
                return b"__cxa_throw" in os.pread(file.fileno(), _MOST_READ, 0)
    return False
