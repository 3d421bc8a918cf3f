"""Time in interrupt handlers."""
