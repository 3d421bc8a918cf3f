"""Reads recordings line by line, and explains what is wrong with a file that is not one."""

import codecs
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from otel_lens.model import LensError
from otel_lens.model.records import Record
from otel_lens.model.text import printable

if TYPE_CHECKING:
    from otel_lens.export.recording.decoder import RecordingDecoder

log = logging.getLogger(__name__)

LINE_BYTES = 32 * 2**20

_GIVE_A_RECORDING = "Give a file written by --output, or by a Collector's file exporter with format: json"
_WIDE = "is UTF-16 or UTF-32 text", "Convert it to UTF-8, for example with iconv -f UTF-16 -t UTF-8"
_OTHER_FORMATS = {
    b"\x1f\x8b": ("is compressed with gzip", "Unpack it first, with gunzip"),
    b"\x28\xb5\x2f\xfd": ("is compressed with zstd", "Unpack it first, with unzstd"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"\0{"), _WIDE),
}


def read(*paths: Path, advance: Callable[[int], object] = lambda _: None) -> Iterator[Record]:
    """Yields the records in the files, as the agent's listener saw them. Raises LensError for a bad file.

    Only one line is in memory at a time. `advance` is called with the size of each line in bytes.
    """
    # Imported here so that the agent, which only writes, never loads msgspec.
    from otel_lens.export.recording.decoder import RecordingDecoder

    # The files share one decoder, because a Collector continues running totals from one file to the next.
    decoder = RecordingDecoder()
    for path in paths:
        decoder.name = printable(str(path))
        try:
            with open(path, "rb", buffering=2**20) as file:
                yield from _records(file, decoder, advance)
        except OSError as error:
            raise LensError(f"Cannot read {decoder.name}: {error.strerror}", _GIVE_A_RECORDING) from None


def _records(
    file: BinaryIO, decoder: "RecordingDecoder", advance: Callable[[int], object]
) -> Iterator[Record]:
    """Yields one file's records. A last line that is cut off gives a warning; other damage raises."""
    name, requests = decoder.name, 0
    for number, line in _lines(file, name):
        advance(len(line))
        try:
            records = decoder.decode(line.decode(errors="replace"))
        except EOFError:
            if (requests or line.startswith(b'{"resource')) and next(_lines(file, name), None) is None:
                log.warning("%s is cut off in line %d. It was read up to there.", name, number)
                return
            raise _damaged(name, number, requests) from None
        except ValueError:
            raise _damaged(name, number, requests) from None
        requests += 1
        yield from records
    if not requests:
        raise LensError(f"{name} is empty", _GIVE_A_RECORDING)


def _lines(file: BinaryIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is not blank, with its number. Raises for a known other format or a huge line."""
    for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), b""), 1):
        for magic, (cause, remedy) in _OTHER_FORMATS.items() if number == 1 else ():
            if line.startswith(magic):
                raise LensError(f"{name} {cause}", remedy)
        if len(line) > LINE_BYTES:
            raise LensError(
                f"Line {number} of {name} is longer than {LINE_BYTES >> 20} MiB",
                f"{_GIVE_A_RECORDING} and smaller batches",
            )
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def _damaged(name: str, number: int, requests: int) -> LensError:
    """Returns the error for a bad line. With no good `requests` before it, the file is no recording."""
    if requests:
        return LensError(
            f"Line {number} of {name} is not OTLP JSON", "Remove that line, or copy the file again"
        )
    return LensError(
        f"{name} is not a recording: line {number} is not one whole OTLP JSON request", _GIVE_A_RECORDING
    )
