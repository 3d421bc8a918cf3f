"""Every span, attribute, metric and verdict kind, declared once. One module a signal."""

import importlib
import pkgutil

from otel_lens.semconv.catalog import ATTRIBUTES, METRICS, SPANS, VERDICT_KINDS, Metric

__all__ = ["ATTRIBUTES", "METRICS", "SPANS", "VERDICT_KINDS", "Metric"]

for _module in pkgutil.iter_modules(__path__):
    if not _module.name.startswith("_"):
        importlib.import_module(f"{__name__}.{_module.name}")
