"""Times CUDA launches in short bursts, every few seconds.

A probe on its return makes each launch much slower, even if it does nothing, so it is attached only for a
burst. While `burst` is set in the kernel, a launch is counted at its return. So that probe is attached before
`burst` is set, and stays until `burst` is clear and every such launch has returned. A launch that hangs
therefore stays visible.
"""

import itertools
import logging
import threading
from typing import Any

from otel_lens.model import LensError
from otel_lens.semconv import cuda
from otel_lens.signals.cuda.gpu_calls import GpuLibraryProbe
from otel_lens.workload import sandbox

log = logging.getLogger(__name__)

LAUNCH_RETURNED = "launch_returned"


class Bursts:
    """Runs the thread that starts and ends bursts. With `always` one burst never ends, and no thread runs."""

    #: A burst lasts from its first launch, so the first launches after a quiet time are timed.
    length_s = 0.1
    pause_s = 4.9

    def __init__(self, probe: GpuLibraryProbe, state: Any, *, always: bool) -> None:
        self._probe, self._state, self._always = probe, state, always
        self._allowed = False
        self._launching, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        probe.shared.held.callback(self._close)

    def allow(self) -> None:
        """Starts the first burst, unless it has been started."""
        if not self._allowed:
            self._allowed = True
            self._state.reported, self._state.burst = self._always, 1
            if not self._always:
                self._thread.start()

    def begin(self, _notice: object) -> None:
        """Handles the kernel's notice that the burst has had its first launch."""
        self._launching.set()

    def _close(self) -> None:
        self._closed.set()
        self._launching.set()
        while self._thread.is_alive():
            self._thread.join(0.25)
            if self._thread.is_alive():  # it may be waiting for a library's file system
                sandbox.abandon()

    def _work(self) -> None:
        for number in itertools.count(2):
            self._launching.wait()
            if self._closed.wait(self.length_s):
                return
            self._end()
            if self._closed.wait(self.pause_s):
                return
            try:
                self._probe.libraries.switch(LAUNCH_RETURNED, True)
            except LensError as error:
                log.warning("Launches are counted, but no longer timed. %s", error)
                return
            self._launching.clear()
            if self._closed.wait(0.05):  # for a launch that met its breakpoint before the attachment
                return
            self._state.reported, self._state.burst = False, number

    def _end(self) -> None:
        """Ends a burst, waits for the timed launches to return, and detaches from their returns."""
        probe = self._probe
        self._state.burst = 0
        probe.shared.kernel.barrier.wait()
        wait_s = 0.01
        while any(probe.names_of(call)[1] == cuda.LAUNCH for call in probe.open_calls()):
            if self._closed.wait(wait_s := min(2 * wait_s, 1)):
                return
        probe.libraries.switch(LAUNCH_RETURNED, False)
