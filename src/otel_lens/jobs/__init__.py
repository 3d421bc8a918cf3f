"""Each Slurm job's summary span, and its own recording."""

from otel_lens.jobs.accounts import Accounts

__all__ = ["Accounts"]
