"""Recordings: OTLP JSON, one export request a line."""

from otel_lens.export.recording.progress import read_showing_progress
from otel_lens.export.recording.reader import read

__all__ = ["read", "read_showing_progress"]
