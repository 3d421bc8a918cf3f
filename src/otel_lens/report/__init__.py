"""The report: verdicts first, then their evidence."""

from otel_lens.report.report import Report

__all__ = ["Report"]
