"""Formats figures for the cells of the report's tables and of `top`."""

from collections import Counter

from otel_lens.lang import Translator
from otel_lens.model import Totals
from otel_lens.model.text import seconds, size

#: Stands in a cell that has no figure. `count`, `duration` and `volume` return it for zero.
NOTHING = "-"


def count(value: float) -> str:
    return f"{value:,.0f}" if value else NOTHING


def duration(value_s: float) -> str:
    return seconds(value_s) if value_s else NOTHING


def volume(value_bytes: float) -> str:
    return size(value_bytes) if value_bytes else NOTHING


def by_cause(causes: Counter[str], _: Translator) -> str:
    """Returns the total count and its cause, as in `7 ECONNREFUSED`, or `7 (mixed)` for several causes."""
    cause = next(iter(causes)) if len(causes) == 1 else _("(mixed)")
    return f"{causes.total():,} {cause}" if causes else NOTHING


def percentile(totals: Totals, percent: float) -> str:
    """Returns that percentile of the events' durations, as in `2.5 ms`."""
    return seconds(totals.percentile(percent) / 1e9) if totals.count else NOTHING


def percentage(share: float) -> str:
    """Returns a share as a whole percentage, or `<1%` if it is tiny but not zero."""
    return f"{share:.0%}" if share >= 0.01 or not share else "<1%"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 9.95 else f"{per_second:.1f}/s"


def throughput(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"
