"""Writes and reads recordings: files of OTLP JSON, with one export request on each line."""

from otel_lens.export.recording.progress import read_showing_progress
from otel_lens.export.recording.reader import read

__all__ = ["read", "read_showing_progress"]
