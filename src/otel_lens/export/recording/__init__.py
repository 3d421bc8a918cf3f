"""Recordings: OTLP JSON, one export request a line."""

from otel_lens.export.recording.reader import read

__all__ = ["read"]
