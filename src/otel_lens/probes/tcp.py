"""TCP connects and retransmits."""

import ipaddress
from typing import Any, ClassVar

from otel_lens.model import Attributes, Value
from otel_lens.probes.shared.probe import Probe, Signal, slow
from otel_lens.semconv import tcp


def _describe(peer: Any) -> tuple[str, Attributes]:
    address = ipaddress.IPv6Address(bytes(peer.address))
    attributes: dict[str, Value] = {tcp.PEER_ADDRESS: str(address.ipv4_mapped or address)}
    if peer.port:
        attributes[tcp.PEER_PORT] = peer.port
    if peer.syn_retransmits:
        attributes[tcp.SYN_RETRANSMITS] = peer.syn_retransmits
    return tcp.CONNECT_SPAN, attributes


class Tcp(Probe):
    name = "tcp"
    bcc = True
    settings = (slow("tcp", "200ms", "A connect"),)
    optional_hooks: ClassVar = {
        "connects that fail before any packet is sent (no route) are not seen": (
            "tcp_v4_connect",
            "tcp_v6_connect",
        ),
    }

    def signals(self) -> tuple[Signal, ...]:
        return (
            Signal(tcp.CONNECT, "SIGNAL_CONNECT", "tcp_peer", _describe),
            Signal(tcp.RETRANSMIT, "SIGNAL_RETRANSMIT", "tcp_peer", _describe),
        )


PROBE = Tcp
