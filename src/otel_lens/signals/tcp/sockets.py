"""Names the socket at which packets were dropped."""

from otel_lens.model.observations import Attributes
from otel_lens.semconv.tcp import LOCAL_ADDRESS, LOCAL_PORT


def socket_name(attributes: Attributes) -> str:
    """Returns the address and port of the socket whose queue was full, or an empty string for other drops."""
    if LOCAL_PORT not in attributes or LOCAL_ADDRESS not in attributes:
        return ""
    host, port = str(attributes[LOCAL_ADDRESS]), attributes[LOCAL_PORT]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
