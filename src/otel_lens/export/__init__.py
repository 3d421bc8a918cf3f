"""Exports spans, metrics and verdicts as OTLP, over the network or to a file."""

from otel_lens.export.environment import endpoint_is_set
from otel_lens.export.exporter import Exporter
from otel_lens.export.network import check_endpoints

__all__ = ["Exporter", "check_endpoints", "endpoint_is_set"]
