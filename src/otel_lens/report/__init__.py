"""Shows records to a reader: as a report on the terminal, a page (`html`) or a live view (`top`).

Nothing here names a signal. Each signal declares how it is shown in a `view.View`.
"""

from otel_lens.report.report import Report

__all__ = ["Report"]
