"""Names for the packets that the `tcp` probe sees dropped."""

from otel_lens.semconv.catalog import Metric, attribute, metric, verdict_kind

DROP = "tcp.drop"

LISTEN_OVERFLOW = "TCP_LISTEN_OVERFLOW"

REASON = attribute(
    "lens.net.drop.reason", "string", f"The kernel's name for it, such as `{LISTEN_OVERFLOW}`."
)
LOCAL_ADDRESS = attribute(
    "network.local.address", "string", "The address of the socket whose queue was full."
)
LOCAL_PORT = attribute("network.local.port", "int", "The port of the socket whose queue was full.")

DROPS = metric(
    Metric(
        "lens.net.drops",
        "counter",
        "{packet}",
        "Packets that this host dropped for a harmful reason.",
        by=(REASON, LOCAL_ADDRESS, LOCAL_PORT),
        signal=DROP,
    )
)

NET_DROP = verdict_kind("net_drop", "This host drops packets, such as at a listener whose queue is full.")
