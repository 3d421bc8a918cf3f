"""Settings that hold for some workloads, devices or peers alone."""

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


@dataclass(frozen=True)
class Pattern:
    """Names, in which `*` is any text, and networks such as 10.2.0.0/16."""

    written: tuple[str, ...]

    def matches(self, names: Iterable[str]) -> bool:
        return any(_matches(one, name) for name in names for one in self.written)


@dataclass(frozen=True)
class Override:
    #: By `workload`, `device` or `peer`. All must match.
    where: Mapping[str, Pattern]
    settings: Settings
    #: The same keys, as the user wrote their values.
    written: Mapping[str, object]


def pattern(value: object) -> Pattern:
    names: list[Any] = value if isinstance(value, list) else [value]
    if not 0 < len(names) <= _MOST_NAMES or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"a name in quotes, or a list of up to {_MOST_NAMES}")
    for name in filter(_LIKE_A_NETWORK.fullmatch, names):
        try:
            ipaddress.ip_network(name, strict=False)
        except ValueError:
            raise ValueError('networks written like "10.2.0.0/16"') from None
    return Pattern(tuple(names))


@functools.lru_cache(maxsize=4096)
def _matches(written: str, name: str) -> bool:
    try:
        return ipaddress.ip_address(name) in ipaddress.ip_network(written, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", written))
