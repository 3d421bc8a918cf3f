"""The report as one self-contained page."""

from otel_lens.report.html.page import Page

__all__ = ["Page"]
