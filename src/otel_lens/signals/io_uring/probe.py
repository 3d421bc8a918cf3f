"""io_uring requests, from submission to completion, and the threads that submit them."""

import mmap
from collections import Counter
from typing import Any, ClassVar

from otel_lens.model import Attributes, Batch, LensError, Owner, Reading, Workload
from otel_lens.semconv import common, io_uring
from otel_lens.semconv.common import CPU_MODE
from otel_lens.sensor.clock import boot_ns
from otel_lens.sensor.probe import BpfProbe, EventKind, slow
from otel_lens.signals.io_uring.facts import Submitter

#: How long an idle thread is remembered, and how often dead processes' rings are looked for.
_IDLE_NS = 10 * 10**9


def _submitter(owner: Owner, thread: str, now: Any, earlier: Any) -> Submitter:
    """Returns what a thread did between two readings of its running sums."""
    pinned_requests = now.pinned_requests - earlier.pinned_requests
    pinned_size = now.pinned_size - earlier.pinned_size
    return Submitter(
        owner,
        thread,
        requests=now.requests - earlier.requests,
        depth=now.depth - earlier.depth,
        elapsed_ns=now.elapsed_ns - earlier.elapsed_ns,
        ran_ns=now.ran_ns - earlier.ran_ns,
        waited_ns=now.waited_ns - earlier.waited_ns,
        user_ns=now.user_ns - earlier.user_ns,
        system_ns=now.system_ns - earlier.system_ns,
        polled_requests=now.polled_requests - earlier.polled_requests,
        pinned_requests=pinned_requests,
        pinned_size=pinned_size,
        pinned_pages=max(pinned_size // mmap.PAGESIZE, pinned_requests),
        timed_ns=now.timed_ns - earlier.timed_ns,
        timed_size=now.timed_size - earlier.timed_size,
    )


class IoUringProbe(BpfProbe):
    name = "io_uring"
    default = False
    settings = (slow("io_uring", "100ms", "Unless it waits for a peer or a timer, a request"),)
    #: None is required, so that `start` can tell a kernel that is too old from one that refuses.
    optional_hooks: ClassVar = {
        "common": ("io_uring_complete", "io_uring_fail_link", "io_uring_create", "block_bio_queue"),
        "submit_req": ("io_uring_submit_req",),
        "submit_sqe": ("io_uring_submit_sqe",),
        "malformed": ("io_uring_req_failed",),
        "overflow": ("io_uring_cqe_overflow",),  # a kernel without it has those completions in the usual hook
    }

    def start(self) -> None:
        kernel = self.shared.kernel
        missing = kernel.start(self.object, self.optional_hooks)
        if not kernel.call(self.object, "serves_kernel", 0):
            raise LensError(
                "This kernel has no io_uring, or its tracepoints do not tell one request from another",
                "Use Linux 5.14 or later, or a 5.10 from 5.10.162, built with CONFIG_IO_URING",
            )
        if error := missing.get("common") or ("submit_sqe" in missing and missing.get("submit_req")):
            raise error
        if "malformed" in missing:
            cause = "This kernel does not trace malformed io_uring requests, so they may go uncounted"
            self.blind_spots.append(LensError(cause, "Use Linux 5.18 or later"))
        self._threads, self._rings, self._pending = (
            kernel.maps[f"uring_{name}"] for name in ("threads", "rings", "pending")
        )
        #: For each kind of buffer, a bit for every opcode that reads or writes it.
        self._buffers = {kind: self.object.layouts.constant(kind.upper()) for kind in ("plain", "registered")}
        self._sums: dict[int, Any] = {}
        self._swept, self._orphans = boot_ns(), set[tuple[int, int]]()
        self.shared.owners.id_sources.append(lambda: (kept.origin.owner for _, kept in self._pending.items()))

    def event_kinds(self) -> tuple[EventKind, ...]:
        return (
            EventKind(io_uring.SUBMISSION, "EVENT_SUBMISSION", "io_uring_detail", self._describe),
            EventKind(
                io_uring.COMPLETION, "EVENT_COMPLETION", "io_uring_detail", self._describe, size=common.SIZE
            ),
        )

    def collect(self, batch: Batch) -> None:
        if self._sums or any(tally.event == io_uring.SUBMISSION for tally in batch.tallies):
            submitters = self._submitters()
            batch.facts += submitters
            batch.readings += self._readings(submitters)
        if boot_ns() - self._swept >= _IDLE_NS:
            self.sweep()

    def sweep(self) -> None:
        """Forgets rings whose process was gone at the last sweep too, and counts their pending requests."""
        processes = self.shared.kernel.maps["processes"]
        orphans = {(at, ring.owner) for at, ring in self._rings.items() if not processes.get(ring.pid)}
        gone, self._orphans, self._swept = orphans & self._orphans, orphans - self._orphans, boot_ns()
        for address, _ in gone:
            self._rings.discard(address)
        if gone:
            rings = {address for address, _ in self._rings.items()}
            left = self._pending.take(lambda key: key.ring not in rings and not self._rings.get(key.ring))
            self.shared.losses.add(self.name, "never_completed", len(left), lossy=True)

    def _submitters(self) -> list[Submitter]:
        """Returns what each submitting thread has done since the last call, and forgets idle threads."""
        before, self._sums, found = self._sums, {}, []
        for key, thread in list(self._threads.items()):
            sums = type(thread.sums).from_buffer_copy(thread.sums)
            earlier = before.get(key, type(sums)())
            if bytes(sums) != bytes(earlier):
                found.append(_submitter(self.shared.owners[thread.owner], f"{key:x}", sums, earlier))
            elif boot_ns() - thread.submitted >= _IDLE_NS:
                self._threads.discard(key)
                continue
            self._sums[key] = sums
        return found

    def _readings(self, submitters: list[Submitter]) -> list[Reading]:
        readings, requests, depths = [], Counter[Workload](), Counter[Workload]()
        for one in submitters:
            workload = one.owner.workload
            requests[workload] += one.requests
            depths[workload] += one.depth
            ticked_ns = one.user_ns + one.system_ns
            user_ns = one.ran_ns * one.user_ns // ticked_ns if ticked_ns else 0
            for mode, ns in (("user", user_ns), ("system", one.ran_ns - user_ns)):
                if ns:
                    readings.append(Reading(io_uring.CPU_TIME, workload, {CPU_MODE: mode}, ns / 1e9))
            if one.pinned_pages:
                readings.append(Reading(io_uring.PINNED_PAGES, workload, {}, one.pinned_pages))
        for workload, submitted in (+requests).items():
            readings.append(Reading(io_uring.QUEUE_DEPTH, workload, {}, depths[workload] / submitted))
        return readings

    def _describe(self, request: Any) -> tuple[str, Attributes]:
        known = request.opcode < len(io_uring.OPERATIONS)
        operation = io_uring.OPERATIONS[request.opcode] if known else "other"
        attributes = {io_uring.OPERATION: operation}
        for buffers, opcodes in self._buffers.items():
            if opcodes >> request.opcode & 1:
                attributes[io_uring.BUFFERS] = buffers
        return f"io_uring {operation}", attributes


PROBE = IoUringProbe
