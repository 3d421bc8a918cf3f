"""Identifies a process's workload (its container, pod, job, VM or unit), and reads what it has mapped."""

from otel_lens.workload.identity import identify

__all__ = ["identify"]
