"""Tells probes which watched processes map the files that they wait for.

It has a thread of its own, since looking into another process can be slow, or hang on its filesystem.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from otel_lens.loader import Kernel
from otel_lens.sensor.notices import Notices
from otel_lens.workload import mappings
from otel_lens.workload.failure import ReadError

log = logging.getLogger(__name__)

#: The kernel reports a mapping as mmap() begins. This delay lets the call end, and turns a burst of notices
#: into one callback.
_SETTLE_S = 0.02
_MOST_WAITING = 8192

#: A function that inspects the process with this pid. It runs on the discovery thread.
Look = Callable[[int], object]


class Discovery:
    """The discovery thread and its queue of callbacks, each due at some time."""

    def __init__(self, kernel: Kernel, notices: Notices) -> None:
        self._files = kernel.state.files
        #: The kernel compares only this many bytes of a file's name.
        self._prefix_size = ctypes.sizeof(self._files) // len(self._files)
        self._subscribers: dict[bytes, list[Look]] = {}
        self._due: dict[tuple[Look, int], float] = {}
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._closed = False
        layouts = kernel.core.layouts
        notices.subscribe(
            layouts.named("lens_notice").NOTICE_MAPPING, layouts.named("lens_mapping"), self._read
        )

    def subscribe(self, name: bytes, look: Look) -> None:
        """Has `look(pid)` called for each watched process that maps a file called `name`, now or later.

        Only the first 8 bytes of the file's name are compared. A child that inherits the mapping by forking
        is not reported. Call this while probes start.
        """
        prefix = name[: self._prefix_size]
        self._subscribers.setdefault(prefix, []).append(look)
        self._files[list(self._subscribers).index(prefix)] = int.from_bytes(prefix, "little")

    def later(self, delay_s: float, look: Look, pid: int) -> None:
        """Calls `look(pid)` on the discovery thread after a delay. Any thread may ask.

        Requests for the same call are merged into the earliest. A request is dropped if the queue is full.
        """
        with self._changed:
            due = time.monotonic() + delay_s
            if len(self._due) < _MOST_WAITING and due < self._due.get((look, pid), due + 1):
                self._due[look, pid] = due
                self._changed.notify()

    def begin(self, running: Iterable[int]) -> None:
        """Starts the thread, which first searches the mappings of the processes already `running`."""
        with self._changed:  # Not through `later`, as a host may have more processes than can wait there.
            self._due |= {(self._survey, pid): 0 for pid in (running if self._subscribers else ())}
        self._thread.start()

    def stop(self) -> bool:
        """Asks the thread to end, and returns whether it has. A slow callback may keep it running."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join(0.5)
        return not self._thread.is_alive()

    def _read(self, notice: Any) -> None:
        for look in self._subscribers.get(notice.file.to_bytes(self._prefix_size, "little"), ()):
            self.later(_SETTLE_S, look, notice.pid)

    def _survey(self, pid: int) -> None:
        try:
            with open(f"/proc/{pid}/maps", "rb") as maps:
                text = maps.read(mappings.MAX_TEXT)
        except OSError:
            return
        for look in {
            look for name, looks in self._subscribers.items() if b"/" + name in text for look in looks
        }:
            self.later(0, look, pid)

    def _work(self) -> None:
        while (ready := self._wait()) is not None:
            for look, pid in ready:
                try:
                    if not self._closed:
                        look(pid)
                except ReadError as error:
                    log.debug("%s", error)
                except Exception:
                    log.exception("Process %d could not be looked into", pid)

    def _wait(self) -> list[tuple[Look, int]] | None:
        """Waits until some callbacks are due, and returns them. Returns None after `stop`."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                if ready := [task for task, due in self._due.items() if due <= now]:
                    for task in ready:
                        del self._due[task]
                    return ready
                self._changed.wait(min(self._due.values()) - now if self._due else None)
        return None
