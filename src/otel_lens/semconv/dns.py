"""Names of the `dns` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, span, verdict_kind
from otel_lens.semconv.common import BUSY_TIME, COUNT, ERROR_TYPE

LOOKUP = "dns.lookup"

OTHER_NAMES = "(others)"

NAME = attribute(
    "dns.question.name", "string", f"The name looked up, or `{OTHER_NAMES}` for those past the limit."
)

LOOKUP_SPAN = span(
    "dns lookup",
    "A call of `getaddrinfo`. Its error is one such as `EAI_NONAME`.",
    *(NAME, COUNT, BUSY_TIME, ERROR_TYPE),
)

LOOKUP_DURATION = metric(
    Metric(
        "dns.lookup.duration",
        "histogram",
        "s",
        "Time to look a name up, or to fail.",
        by=(NAME, ERROR_TYPE),
        event=LOOKUP,
        measure="duration",
    )
)

DNS_SLOW = verdict_kind("dns_slow", "Name lookups are slow.")
DNS_FAIL = verdict_kind("dns_fail", "Name lookups fail.")
