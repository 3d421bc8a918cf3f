"""What the `tcp` probe knows beyond one batch's tallies."""

from dataclasses import dataclass

from otel_lens.model import Owner, Tally
from otel_lens.signals.tcp.peers import address, port

REFUSED = "ECONNREFUSED"


@dataclass(frozen=True, slots=True)
class Answered:
    """A process that was polling a port has connected to it, so its refusals until now were no fault."""

    owner: Owner
    host: str
    port: int

    @classmethod
    def to(cls, connects: Tally) -> "Answered":
        """Returns the fact that would excuse these connects. A client of `localhost` tries both loopbacks."""
        host = address(connects)
        return cls(connects.owner, "127.0.0.1" if host == "::1" else host, port(connects))
