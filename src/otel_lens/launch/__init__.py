"""Starts the command of `run`, and stands in for it towards the shell, the terminal and other processes."""

from otel_lens.launch.child import Child

__all__ = ["Child"]
