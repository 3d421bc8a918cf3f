"""Whose an event is: from a process and its cgroups to a container, pod, job, VM or unit."""

from otel_lens.workload.identity import identify

__all__ = ["identify"]
