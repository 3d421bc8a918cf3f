"""Block requests, from issue to completion."""

import errno
import re
from pathlib import Path
from typing import Any

from otel_lens.model import Attributes, Batch, Value
from otel_lens.model.text import decode
from otel_lens.semconv import block, common
from otel_lens.semconv.common import IO_DIRECTION
from otel_lens.sensor.probe import BpfProbe, EventKind, errno_name, slow
from otel_lens.signals.block.facts import DiskLoad

_DISKSTATS = Path("/proc/diskstats")
#: NVMe multipath sends the requests of nvme0n1 through hidden disks such as nvme0c1n1.
_NVME_PATH = re.compile(r"^(nvme\d+)c\d+")
#: The kernel's blk_status_t, from 1, as the errno that an application gets. Later values vary by release.
_STATUS = (
    *(errno.EOPNOTSUPP, errno.ETIMEDOUT, errno.ENOSPC, errno.ENOLINK, errno.EREMOTEIO, errno.EBADE),
    *(errno.ENODATA, errno.EILSEQ, errno.ENOMEM, errno.EIO, errno.EREMCHG, errno.EAGAIN, errno.EBUSY),
)


def _error_name(status: int) -> str:
    number = -status if status < 0 else _STATUS[status - 1] if status <= len(_STATUS) else errno.EIO
    return errno_name(number)


class BlockProbe(BpfProbe):
    name = "block"
    eager = True
    bcc = True
    settings = (slow("block", "10ms", "A request"),)

    def start(self) -> None:
        super().start()
        self._operations = self.object.layouts.named("block_operation")
        self._diskstats = _DISKSTATS.read_bytes()

    def event_kinds(self) -> tuple[EventKind, ...]:
        request = EventKind(
            block.REQUEST,
            "EVENT_REQUEST",
            "block_request",
            self._describe,
            _error_name,
            size=common.SIZE,
            queue_time=block.QUEUE_TIME,
        )
        return (request,)

    def collect(self, batch: Batch) -> None:
        """Adds the whole load on each disk that watched processes used.

        It comes from `/proc/diskstats`, because the neighbour that fills a disk's queue may not be watched.
        """
        before, self._diskstats = self._diskstats, _DISKSTATS.read_bytes()
        devices = {
            tally.attributes.get(block.DEVICE) for tally in batch.tallies if tally.event == block.REQUEST
        }
        if devices:
            old, new = _counters(before), _counters(self._diskstats)
            for device in new.keys() & old.keys() & devices:
                rise = [max(now - then, 0) for now, then in zip(new[device], old[device], strict=True)]
                requests, sectors = rise[0] + rise[4], rise[2] + rise[6]
                request_ms, active_ms = rise[3] + rise[7], rise[9]
                batch.facts.append(
                    DiskLoad(device, requests, sectors * 512, request_ms * 10**6, active_ms * 10**6)
                )

    def _describe(self, request: Any) -> tuple[str, Attributes]:
        operation = self._operations(request.operation).name.removeprefix("OPERATION_").lower()
        attributes: dict[str, Value] = {
            block.DEVICE: _NVME_PATH.sub(r"\1", decode(request.device)),
            block.OPERATION: operation,
        }
        if operation in ("read", "write"):
            attributes[IO_DIRECTION] = operation
        if request.writeback:
            attributes[block.WRITEBACK] = True
        return block.SPANS[operation], attributes


def _counters(diskstats: bytes) -> dict[str, list[int]]:
    """Returns the first ten counters of each device in `/proc/diskstats`."""
    rows = (line.split() for line in diskstats.splitlines())
    return {decode(row[2]): [int(field) for field in row[3:13]] for row in rows}


PROBE = BlockProbe
