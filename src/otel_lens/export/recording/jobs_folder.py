"""Writes one recording for each Slurm job into a folder.

Each owner has a folder inside it that no other user may enter, since a file's name and size tell of its job.
"""

import contextlib
import errno
import logging
import os
import queue
import secrets
import socket
import stat
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from otel_lens.export.encoding import EncodedRequest
from otel_lens.export.outbox import LOG_EVERY_S
from otel_lens.export.recording.writer import append, lock
from otel_lens.model import LensError
from otel_lens.model.jobs import Job
from otel_lens.model.text import printable

log = logging.getLogger(__name__)

QUEUE_BYTES = 32 * 2**20
#: The most files for one job on one host. It gets a new one if it is requeued, or the agent restarts.
MOST_FILES = 1000
#: The folder for jobs whose owner is not known. Only the agent's user may enter it.
UNCLAIMED = "unclaimed"

_Made = TypeVar("_Made")
_NOBODY = 65534
#: The tags of <linux/posix_acl.h>, and the id of an entry that has none.
_ACL_USER_OBJ, _ACL_USER, _ACL_GROUP_OBJ, _ACL_MASK, _ACL_OTHER, _ACL_NO_ID = 1, 2, 4, 0x10, 0x20, 2**32 - 1


@dataclass(slots=True)
class _JobFile:
    fd: int
    name: str
    #: Whose folder it is in.
    uid: int | None
    length: int = 0


class JobsFolder:
    """Queues requests for jobs' files. One thread of its own writes them, as the folder may be on NFS.

    Only the constructor raises, with LensError, and only `close` blocks.
    """

    def __init__(self, path: Path) -> None:
        self._name = printable(str(path))
        self._files: dict[Job, _JobFile] = {}
        #: (job, None) closes that job's file, and None alone ends the thread.
        self._queue: queue.SimpleQueue[tuple[Job, EncodedRequest | None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._queued_bytes = 0
        self._lost: Counter[str] = Counter()
        self._quiet_until = 0.0
        try:
            self._folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
            self._check_folder()
        except OSError as error:
            raise LensError(
                f"Cannot write jobs' recordings in {self._name}: {error.strerror}",
                "Set slurm.recordings to a folder that exists and that the agent may write to",
            ) from None
        self._thread = threading.Thread(target=self._run, name="job recordings", daemon=True)
        self._thread.start()

    def put(self, job: Job, request: EncodedRequest) -> None:
        """Queues a request for a job's file. Once half full, the queue takes only those of high priority."""
        with self._lock:
            if self._queued_bytes >= QUEUE_BYTES // (1 if request.high_priority else 2):
                self._lost["job_queue_full"] += request.items
                return
            self._queued_bytes += len(request.body)
        self._queue.put((job, request))

    def end(self, job: Job) -> None:
        """Closes the job's file once its queued requests are written."""
        self._queue.put((job, None))

    def take_losses(self) -> Counter[str]:
        """Returns how many spans and points were lost since the last call, by reason."""
        with self._lock:
            lost, self._lost = self._lost, Counter()
        return lost

    def close(self, timeout_s: float) -> None:
        """Waits for the queue to be written, for `timeout_s` at most."""
        self._queue.put(None)
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            log.warning("%s is too slow, so the last lines of some jobs' recordings are missing.", self._name)

    def _check_folder(self) -> None:
        """Raises unless others cannot write to the folder, and its files can be given to a job's owner."""
        folder = os.fstat(self._folder)
        if folder.st_uid not in (0, os.geteuid()) or folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise LensError(
                f"Others may write to {self._name}, and so could replace a job's recording",
                "Make the agent's user its owner, with mode 711",
            )
        name, stranger = f".otel-lens-{secrets.token_hex(8)}", _NOBODY - (os.geteuid() == _NOBODY)
        os.mkdir(name, 0o700, dir_fd=self._folder)
        try:
            with self._inside(name, stranger) as inner:
                fd = _create(inner, name)
                try:
                    _give_file(fd, stranger)
                finally:
                    os.close(fd)
                    os.unlink(name, dir_fd=inner)
        except OSError as error:
            raise LensError(
                f"Files in {self._name} cannot be handed to a job's owner ({error.strerror})",
                "Use a filesystem with POSIX ACLs, or run the agent as root",
            ) from None
        finally:
            os.rmdir(name, dir_fd=self._folder)

    @contextlib.contextmanager
    def _inside(self, name: str, reader: int | None) -> Iterator[int]:
        """Opens an inner folder, which it makes if need be, and lets `reader` into it."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=self._folder)
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._folder)
        try:
            if reader is not None:
                _give_folder(fd, reader)
            yield fd
        finally:
            os.close(fd)

    def _open(self, job: Job) -> _JobFile:
        uid = job.uid
        with self._inside(UNCLAIMED if uid is None else str(uid), uid) as folder:
            name, fd = _with_free_name(job, lambda name: _create(folder, name))
        file = self._files[job] = _JobFile(fd, name, uid)
        if uid is not None:
            _give_file(fd, uid)
        return file

    def _claim(self, job: Job, file: _JobFile, uid: int) -> None:
        """Moves a file to the folder of its job's owner, who has just become known."""
        with self._inside(UNCLAIMED, None) as old, self._inside(str(uid), uid) as new:
            name, _ = _with_free_name(job, lambda name: _move(old, file.name, new, name))
        file.name, file.uid = name, uid
        _give_file(file.fd, uid)

    def _run(self) -> None:
        while task := self._queue.get():
            job, request = task
            try:
                if request:
                    self._write(job, request)
                elif file := self._files.pop(job, None):
                    os.close(file.fd)
            except OSError as error:
                self._fail(job, error, request.items if request else 0)
        os.close(self._folder)

    def _write(self, job: Job, request: EncodedRequest) -> None:
        with self._lock:
            self._queued_bytes -= len(request.body)
        file = self._files.get(job) or self._open(job)
        append(file.fd, request.body, file.length)
        file.length += len(request.body)
        if file.uid is None and job.uid is not None:
            self._claim(job, file, job.uid)

    def _fail(self, job: Job, error: OSError, items: int) -> None:
        with self._lock:
            self._lost["job_write_failed"] += items
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_EVERY_S
            log.warning(
                "The recording of %s in %s is incomplete: %s. Check the folder's room and quotas.",
                *(job.workload.name, self._name, error.strerror),
            )


def _with_free_name(job: Job, make: Callable[[str], _Made]) -> tuple[str, _Made]:
    """Calls `make` with each of a job's file names until one is free. Returns the name and the result."""
    stem = f"{job.workload.name}.{socket.gethostname().replace('/', '_')}"
    for number in range(1, MOST_FILES + 1):
        with contextlib.suppress(FileExistsError):
            name = f"{stem}.{number}.jsonl"
            return name, make(name)
    raise OSError(errno.EEXIST, f"the job has {MOST_FILES} recordings already")


def _create(folder: int, name: str) -> int:
    """Creates a file and returns its descriptor. It never follows a link or opens an existing file."""
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600, dir_fd=folder)
    lock(fd)  # By this `report` knows that the file is still being written.
    return fd


def _move(old_folder: int, old_name: str, folder: int, name: str) -> None:
    """Moves a file, and raises FileExistsError rather than replace another."""
    os.close(_create(folder, name))
    try:
        os.rename(old_name, name, src_dir_fd=old_folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise


def _give_file(fd: int, uid: int) -> None:
    """Makes that user the file's owner. If that is not permitted, lets the user read it through an ACL."""
    try:
        os.fchown(fd, uid, -1)
    except PermissionError:
        _set_acl(fd, uid, os.R_OK)


def _give_folder(fd: int, uid: int) -> None:
    """Lets that user read the folder through an ACL. Where there are none, makes the user its owner."""
    try:
        _set_acl(fd, uid, os.R_OK | os.X_OK)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        os.fchown(fd, uid, -1)


def _set_acl(fd: int, uid: int, rights: int) -> None:
    """Gives one user those rights, the owner those and writing, and everyone else none."""
    entries = (
        (_ACL_USER_OBJ, rights | os.W_OK, _ACL_NO_ID),
        (_ACL_USER, rights, uid),
        (_ACL_GROUP_OBJ, 0, _ACL_NO_ID),
        (_ACL_MASK, rights, _ACL_NO_ID),
        (_ACL_OTHER, 0, _ACL_NO_ID),
    )
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(fd, "system.posix_acl_access", acl)
