"""The agent's report on its own health: `vitals` gathers it, `endpoint` serves it over HTTP, and `log`
writes to stderr.
"""

import re

from otel_lens.model.settings import Setting, boolean


def _address(value: object) -> tuple[str, int] | None:
    """Parses `PORT` or `HOST:PORT`, and returns the host and port, or None for an empty value."""
    if value == "":
        return None
    match = re.fullmatch(r"(?:([\w.-]{1,253}):|\[([\da-f:.]+)\]:)?(\d{1,5})", str(value), re.ASCII | re.I)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise ValueError('a port on loopback, such as "9464", or an address and a port: "0.0.0.0:9464"')
    return match[1] or match[2] or "127.0.0.1", int(match[3])


SETTINGS = (
    Setting(
        "health.listen",
        _address,
        "",
        "Where `agent` serves /healthz and /readyz: `PORT` on loopback, or `HOST:PORT`.",
    ),
    Setting(
        "health.probe_cost",
        boolean,
        False,
        "Have the kernel time the probes. It slows every BPF program on the host, and needs CAP_SYS_ADMIN.",
    ),
)
