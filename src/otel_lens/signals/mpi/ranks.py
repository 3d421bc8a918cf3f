"""Which rank of which job each process is, and the spans that hold a job's trace together.

Every agent derives the trace's id, and its root's, from what the launcher gave the ranks. So agents on
different hosts agree without a word between them.
"""

import ctypes
import hashlib
import logging
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_lens.model import Attributes, Batch, Interval, Owner, SpanRef
from otel_lens.model.text import decode
from otel_lens.semconv import mpi
from otel_lens.semconv.collectives import RANK
from otel_lens.sensor.clock import boot_to_unix_ns
from otel_lens.sensor.probe import Shared

log = logging.getLogger(__name__)

_STORE = "store"
#: Open MPI 4 has only 16 bits that differ in its namespaces, but also gives each job this random key.
_KEY = "OMPI_MCA_orte_precondition_transports"
#: A launcher's own come before those that its ranks may have inherited from the batch system.
_JOBS = ("I_MPI_HYDRA_UUID", _STORE, "PMIX_NAMESPACE")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID")
_SLURM = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
_VARIABLES = tuple(name for name in (*_JOBS, _KEY, *_RANKS, *_SLURM) if name != _STORE)


@dataclass
class Rank:
    job: str
    number: int | None
    root: SpanRef
    #: Whether the root is this rank's to send.
    leads: bool
    span_id: bytes = field(default_factory=lambda: random.randbytes(8))

    @property
    def attributes(self) -> Attributes:
        return {mpi.JOB: self.job} | ({} if self.number is None else {RANK: self.number})


def identify(variables: Mapping[str, str], pid: int) -> Rank:
    """Returns a process's rank and job, from its launcher's variables. With none, it is a job of its own."""
    written = next((variables[name] for name in _RANKS if name in variables), "")
    number = int(written) if re.fullmatch("[0-9]{1,9}", written) else None
    job = next((variables[name] for name in _JOBS if name in variables), None)
    if not job and "SLURM_STEP_ID" in variables:
        job = ".".join(variables[name] for name in _SLURM if name in variables)
    identity = f"{job}\0{variables.get(_KEY, '')}".encode() if job else random.randbytes(16)
    digest = hashlib.sha256(identity).digest()
    return Rank(job or f"pid {pid}", number, SpanRef(digest[:16], digest[16:24]), not (job and number))


class Ranks:
    """The MPI ranks that have made a call, by owner id. `wanted` is the C's list of variables to read."""

    def __init__(self, shared: Shared, wanted: Any) -> None:
        self._shared, self._noted = shared, shared.kernel.maps["mpi_ranks"]
        self._known: dict[int, Rank] = {}
        self._gone: set[int] = set()
        #: The ids of the latest spans of ranks and jobs.
        self.just_ended: set[bytes] = set()
        for slot, name in zip(wanted, _VARIABLES, strict=True):
            text = f"{name}=".encode()[: ctypes.sizeof(slot.text)]
            ctypes.memmove(slot.text, text, len(text))
            ctypes.memset(slot.mask, 0xFF, len(text))

    def get(self, identifier: int) -> Rank | None:
        if identifier not in self._known and (noted := self._noted.get(identifier)):
            *texts, store = (decode(bytes(words).partition(b"\0")[0]) for words in noted.texts)
            variables = dict(text.partition("=")[::2] for text in texts) | {_STORE: store.partition(" ")[0]}
            rank = identify({name: value for name, value in variables.items() if value}, noted.pid)
            if not noted.abi and all(rank.job != other.job for other in self._known.values()):
                log.warning(
                    "Process %d has an MPI of unknown ABI, so its job's calls have no sizes.", noted.pid
                )
                self._shared.losses.add("mpi", "abi_unknown")
            self._known[identifier] = rank
        return self._known.get(identifier)

    def adopt(self, batch: Batch, *, last: bool) -> None:
        """Makes each parentless span of a rank, from any probe, a child of that rank's span.

        The rank's own span is sent a tick after the rank is found gone, when all its calls have been read.
        """
        if not self._known:
            return
        parents: dict[Owner, SpanRef] = {}
        ended = []
        for identifier, rank in list(self._known.items()):
            owner, noted = self._shared.owners[identifier], self._noted.get(identifier)
            parents[owner] = SpanRef(rank.root.trace_id, rank.span_id)
            process = self._shared.kernel.maps["processes"].get(noted.pid)
            if last or identifier in self._gone:
                ended += self._spans(rank, owner, noted)
                self._noted.discard(identifier)
                self._gone.discard(identifier)
                del self._known[identifier]
            elif not process or process.owner != identifier or process.last_task:
                self._gone.add(identifier)
        for interval in batch.intervals:
            interval.parent = interval.parent or parents.get(interval.owner)
        if self._shared.settings["spans.level"] in ("traced", "all"):
            batch.intervals += ended
            self.just_ended = {span.span_id for span in ended}

    @staticmethod
    def _spans(rank: Rank, owner: Owner, noted: Any) -> list[Interval]:
        if owner.traceparent:  # its spans are in the trace that it was given
            return []
        offset = boot_to_unix_ns()
        start, end = noted.first + offset, noted.latest + offset
        name = "mpi rank" if rank.number is None else f"mpi rank {rank.number}"
        own = Interval(name, owner, start, end, rank.attributes, rank.root, span_id=rank.span_id)
        root = Interval(mpi.JOB_SPAN, owner, start, end, {mpi.JOB: rank.job}, root=True)
        root.own_trace_id, root.span_id = rank.root
        return [own, root] if rank.leads else [own]
