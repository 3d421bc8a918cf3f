"""Reads recordings line by line, and explains what is wrong with a file that is not one."""

import bz2
import codecs
import contextlib
import fcntl
import gzip
import lzma
import os
import shutil
import sqlite3
import stat
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import cast

from otel_lens.export.recording.completeness import Completeness
from otel_lens.export.recording.decoder import RecordingDecoder
from otel_lens.export.recording.job_overlap import JobOverlap
from otel_lens.export.recording.memory import Memory
from otel_lens.model import LensError
from otel_lens.model.gaps import Gap
from otel_lens.model.records import Record
from otel_lens.model.text import printable
from otel_lens.semconv.recording import FORMAT_VERSION

LINE_BYTES = 32 * 2**20

_REQUEST_START = b'{"resource'
_GIVE_A_RECORDING = "Give a file written by --output, or by a Collector's file exporter with format: json"
_UNPACKERS: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_WIDE = "is UTF-16 or UTF-32 text", "Convert it to UTF-8, for example with iconv -f UTF-16 -t UTF-8"
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": ("is compressed with zstd", "Unpack it first, with unzstd"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"\0{"), _WIDE),
}


def read(
    *paths: Path,
    on_gap: Callable[[Gap], object] = lambda _: None,
    advance: Callable[[int], object] = lambda _: None,
) -> Iterator[Record]:
    """Yields the records in the files, each once, as the agent's listener saw them.

    Raises LensError for a bad file. After the last record, `on_gap` is called with each thing that the files
    lack. `advance` is called with the number of bytes of a file that each line took.
    """
    completeness = Completeness()
    empty: list[str] = []
    try:
        with contextlib.closing(Memory()) as memory, contextlib.ExitStack() as copies:
            # The files share one decoder, because a Collector continues running totals from one to the next.
            decoder = RecordingDecoder(memory)
            files = {path: _rereadable(path, copies) if len(paths) > 1 else path for path in paths}
            jobs = {path for path in paths if len(paths) > 1 and _is_of_a_job(files[path])}
            overlap = JobOverlap(memory) if jobs and not jobs.issuperset(paths) else None
            if overlap:
                for path in jobs:
                    with contextlib.suppress(LensError):  # It is raised below, with the file's own name.
                        overlap.note_job(read(files[path]))
            for path in sorted(paths, key=jobs.__contains__):
                decoder.begin_file(printable(str(path)))
                records = _read_file(files[path], decoder, completeness, advance, empty)
                if overlap:
                    records = filter(partial(overlap.counts, of_job=path in jobs), records)
                yield from records
    except sqlite3.Error as error:
        raise LensError(
            f"Cannot keep a temporary file of what has been read: {error}", "Set TMPDIR to a folder with room"
        ) from None
    gaps = list(completeness.gaps())
    if empty and len(empty) == len(paths):
        raise LensError(f"{empty[0]} is empty: if it is a recording, it is incomplete", _GIVE_A_RECORDING)
    if gaps and not completeness.saw_ours and all(gap.kind == "foreign" for gap in gaps):
        raise LensError(
            f"{gaps[0].file} is not from otel-lens: it holds only OTLP from other instrumentation",
            "Give a file written by --output, or by a Collector that otel-lens sends to",
        )
    for gap in gaps:
        on_gap(gap)


def _rereadable(path: Path, copies: contextlib.ExitStack) -> Path:
    """Returns the path or, for a pipe, that of a nameless copy. A job's recording is read more than once."""
    if not (os.path.exists(path) and path.is_fifo()):
        return path
    try:
        folder = os.environ.get("TMPDIR") or "/var/tmp"
        copy = copies.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        with path.open("rb") as pipe, open(copy.fileno(), "wb", closefd=False) as writer:
            shutil.copyfileobj(pipe, writer)
    except OSError as error:
        raise LensError(
            f"Cannot keep a temporary copy of {printable(str(path))}: {error.strerror}",
            "Set TMPDIR to a folder with room",
        ) from None
    return Path(f"/proc/self/fd/{copy.fileno()}")


def _is_of_a_job(path: Path) -> bool:
    """Returns whether a file begins as a job's recording."""
    if not os.path.isfile(path):
        return False
    # What is wrong with a file is explained when it is read.
    unreadable = LensError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError
    with (
        contextlib.suppress(*unreadable),
        contextlib.closing(Memory()) as memory,
        open(path, "rb") as file,
    ):
        for _, text in _lines(file, "", lambda _: None):
            return RecordingDecoder(memory).decode(text.decode(errors="replace")).begins_job
    return False


def _read_file(
    path: Path,
    decoder: RecordingDecoder,
    completeness: Completeness,
    advance: Callable[[int], object],
    empty: list[str],
) -> Iterator[Record]:
    """Yields one file's records, and adds its name to `empty` if it has no line."""
    completeness.begin_file(decoder.name)
    try:
        with cast(BufferedReader, open(path, "rb", buffering=2**20)) as file:
            has_lines = yield from _records(_lines(file, decoder.name, advance), decoder, completeness)
            if not has_lines:
                completeness.tear()
                empty.append(decoder.name)
            completeness.end_file(growing=completeness.is_unfinished and _is_growing(file))
    except (OSError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or printable(str(error))
        raise LensError(f"Cannot read {decoder.name}: {cause}", _GIVE_A_RECORDING) from None


def _records(
    lines: Iterator[tuple[int, bytes]], decoder: RecordingDecoder, completeness: Completeness
) -> Generator[Record, None, bool]:
    """Yields the lines' records, and returns whether there was any line.

    A line may be cut off only at a recording's end: that of the file, or where a restart began another.
    """
    requests = torn = 0
    for number, text in lines:
        try:
            line = decoder.decode(text.decode(errors="replace"))
        except EOFError:
            if torn or not (requests or _REQUEST_START.startswith(text[: len(_REQUEST_START)])):
                raise _damaged(decoder.name, torn or number, requests) from None
            torn = number
            completeness.tear()
            continue
        except ValueError:
            raise _damaged(decoder.name, torn or number, requests) from None
        if torn and not (requests and FORMAT_VERSION in line.facts):
            raise _damaged(decoder.name, torn, requests)
        requests, torn = requests + 1, 0
        completeness.add(line)
        yield from line.records
    return bool(requests or torn)


def _lines(file: BufferedReader, name: str, advance: Callable[[int], object]) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not blank, with its number. Raises for a known other format or a huge line.

    Where a compressed file is cut off, it yields the beginning of a request.
    """
    start, position, number = file.peek(), 0, 0
    for magic, (cause, remedy) in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise LensError(f"{name} {cause}", remedy)
    text = next((unpack(file) for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), file)
    try:
        for number, line in enumerate(iter(lambda: text.readline(LINE_BYTES + 1), b""), 1):
            if len(line) > LINE_BYTES:
                raise LensError(
                    f"Line {number} of {name} is longer than {LINE_BYTES >> 20} MiB",
                    f"{_GIVE_A_RECORDING} and smaller batches",
                )
            if file.seekable():
                advance(file.tell() - position)
                position = file.tell()
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line
    except EOFError:
        yield number + 1, _REQUEST_START


def _is_growing(file: BufferedReader) -> bool:
    """Returns whether otel-lens is writing a file that has been read to its end, or has just finished it."""
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:  # Cluster file systems are often mounted without locks.
        return isinstance(error, BlockingIOError)
    return os.fstat(file.fileno()).st_size > file.tell()


def _damaged(name: str, number: int, requests: int) -> LensError:
    """Returns the error for a bad line. With no good `requests` before it, the file is no recording."""
    if requests:
        return LensError(
            f"Line {number} of {name} is not OTLP JSON", "Remove that line, or copy the file again"
        )
    return LensError(
        f"{name} is not a recording: line {number} is not one whole OTLP JSON request", _GIVE_A_RECORDING
    )
