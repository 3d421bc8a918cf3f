"""Settings that apply only to some workloads, devices or peers."""

import fnmatch
import functools
import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from otel_lens.model.settings import Settings

_MOST_NAMES = 100
_LIKE_A_NETWORK = re.compile(r"[\da-f.:]*[.:][\da-f]*/\d+")

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class Pattern:
    """A list of names, in which `*` matches any text, and of networks such as 10.2.0.0/16."""

    written: tuple[str, ...]

    def matches(self, names: Iterable[str]) -> bool:
        """Returns whether any of the names matches."""
        for name in names:
            address = _address(name) if self._networks else None
            if self._text.match(name) or (address and any(address in one for one in self._networks)):
                return True
        return False

    @functools.cached_property
    def _networks(self) -> list[_Network]:
        return list(filter(None, map(_network, self.written)))

    @functools.cached_property
    def _text(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", one)) for one in self.written)
        )


@dataclass(frozen=True)
class Override:
    """One `[[overrides]]` table of the config file."""

    #: Patterns under the keys `workload`, `device` and `peer`. All that are given must match.
    where: Mapping[str, Pattern]
    settings: Settings
    #: The values of `settings` before parsing, for showing to the user.
    written: Mapping[str, object]


def pattern(value: object) -> Pattern:
    """Parses an override's `workload`, `device` or `peer`. Raises ValueError with what is expected."""
    names: list[Any] = value if isinstance(value, list) else [value]
    if not 0 < len(names) <= _MOST_NAMES or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"a name in quotes, or a list of up to {_MOST_NAMES}")
    if not all(map(_network, filter(_LIKE_A_NETWORK.fullmatch, names))):
        raise ValueError('networks written like "10.2.0.0/16"')
    return Pattern(tuple(names))


def _network(written: str) -> _Network | None:
    try:
        return ipaddress.ip_network(written, strict=False)
    except ValueError:
        return None


@functools.lru_cache(maxsize=64)
def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parses an IP address, or returns None. It is cached as every override asks about the same name."""
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
