"""Makes text from a backend, a proxy or a library fit to be logged. It may repeat what it was sent."""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote, unquote_to_bytes

from otel_lens.export.environment import Endpoint
from otel_lens.model.text import printable

#: Anything shorter is no secret, and to hide it would garble ordinary words and numbers.
_SHORTEST_SECRET = 4
_QUOTED_CHARACTERS = 200


def _secrets(endpoint: Endpoint) -> Iterator[str]:
    """Yields the headers' values, what `str` leaves out of the URL, and the credentials of any proxy."""
    import base64  # An agent that only records never needs it.

    for value in endpoint.headers.values():
        yield from (value.decode(errors="replace"), value.decode("latin-1"))
        if value.lower().startswith(b"basic "):
            with contextlib.suppress(ValueError):
                yield from base64.b64decode(value[6:]).decode(errors="replace").split(":", 1)
    yield from (entry.split("=", 1)[-1] for entry in endpoint.url.query.split("&"))
    yield from (part for part in endpoint.url.path.split("/") if part not in str(endpoint))
    for name, proxy in os.environ.items():
        if name.lower().endswith("_proxy"):
            credentials = re.sub(r"^\w+://", "", proxy).rpartition("@")[0]
            yield from (*credentials.split(":", 1), *re.split("[:/?#]", credentials))
            yield base64.b64encode(unquote_to_bytes(os.fsencode(credentials))).decode()


def quoted(message: str, endpoint: Endpoint) -> str:
    """Returns a message without the endpoint's secrets, shortened and made safe for one log line."""
    secrets = {
        form
        for secret in _secrets(endpoint)
        for word in (secret, *secret.split())
        for form in (word, unquote(word), quote(word, safe="", errors="replace"))
        if len(form) >= _SHORTEST_SECRET
    }
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    return printable(message.strip()[:_QUOTED_CHARACTERS]).rstrip(".")
