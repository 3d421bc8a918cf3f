"""Writes and reads recordings: files of OTLP JSON, with one export request on each line."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Gives `reader.read` on first use, so that the agent, which only writes, loads nothing for reading."""
    if name != "read":
        raise AttributeError(name)
    from otel_lens.export.recording.reader import read

    return read
