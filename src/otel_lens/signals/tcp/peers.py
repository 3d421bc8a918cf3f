"""How the network rules name the other end."""

import ipaddress
from collections.abc import Sequence
from functools import lru_cache

from otel_lens.model import Tally, Value
from otel_lens.semconv.tcp import PEER_ADDRESS, PEER_PORT
from otel_lens.verdicts.measures import culprits, heaviest


def address(tally: Tally) -> str:
    """An IPv4 peer of an IPv6 socket is written as IPv4."""
    written = str(tally.attributes[PEER_ADDRESS])
    return written.removeprefix("::ffff:") if "." in written else written


def port(tally: Tally) -> Value:
    """0 for a peer that connected to this end."""
    return tally.attributes.get(PEER_PORT, 0)


def by_peer(tally: Tally) -> str:
    host = address(tally)
    if not port(tally):
        return host
    return f"[{host}]:{port(tally)}" if ":" in host else f"{host}:{port(tally)}"


def by_network(tally: Tally) -> str:
    """The IPv4 address, or the IPv6 /64, which is what one host or site usually has."""
    host = address(tally)
    return _prefix(host) if ":" in host and host != "::1" else host


@lru_cache(maxsize=1024)
def _prefix(host: str) -> str:
    return str(ipaddress.IPv6Network((host, 64), strict=False))


def blame(
    tallies: Sequence[Tally], typical: Sequence[Tally] = ()
) -> tuple[tuple[str, ...], dict[str, Value]]:
    """The culprits, with evidence: their share, and the commonest peer (of `typical`, if given) to try."""
    named = culprits(tallies, by_peer, by_network)
    one = heaviest(typical or tallies, by_peer)[0]
    return named.names, {"culprit_share": named.share, "address": address(one), "port": port(one)}
