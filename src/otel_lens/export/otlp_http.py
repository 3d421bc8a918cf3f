"""Sends OTLP over HTTP. It uses `http.client`, because urllib3 would take 5 MB more memory."""

import base64
import contextlib
import gzip
import http.client
import json
import re
import ssl
import time
import zlib
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

from otel_lens import __version__
from otel_lens.export import tls
from otel_lens.export.environment import Endpoint
from otel_lens.export.http_deadline import Deadline
from otel_lens.export.redaction import quoted
from otel_lens.export.transport import (
    TOO_LARGE,
    TOO_LARGE_REMEDY,
    ExportError,
    check_protobuf_response,
    raise_if_partial,
)
from otel_lens.model import LensError

_RESPONSE_BYTES = 64 * 1024
_REMEDY = "Check that an OTLP/HTTP receiver listens there (usually port 4318), or correct the endpoint"


def _proxy(endpoint: Endpoint) -> SplitResult | None:
    """Returns the proxy that the environment sets for the endpoint, or None to connect directly."""
    url = endpoint.url
    text = getproxies().get(url.scheme)
    if not text or proxy_bypass(url.netloc) or endpoint.is_local:
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if (
            proxy.scheme == "http"
            and (proxy.hostname or "").encode("idna")
            and proxy.port != 0
            and " " not in text
            # Otherwise a part of its password would be taken for its host.
            and text.count("@") == proxy.netloc.count("@")
        ):
            return proxy
    raise LensError(
        f"{url.scheme}_proxy is not an http:// URL",
        f"Correct it, with any password percent-encoded, or add {url.hostname} to no_proxy",
    )


def _retry_after_s(value: str) -> float:
    """Returns the seconds that a Retry-After header asks for, or 0 if it cannot be parsed."""
    try:
        date = parsedate_tz(value)
        return max(0, mktime_tz(date) - time.time() if date else float(int(value)))
    except (ValueError, OverflowError):
        return 0


def _explanation(response: http.client.HTTPResponse, answer: bytes) -> str:
    """Returns the reason in an error response's body. It may be empty."""
    text = answer.decode(errors="replace")
    if response.headers.get_content_type() == "application/x-protobuf":
        from google.protobuf.message import DecodeError
        from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

        with contextlib.suppress(DecodeError):
            text = Status.FromString(answer).message
    return text


class HttpTransport:
    """A `Transport` on one keep-alive connection."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._json = endpoint.protocol == "http/json"
        self._headers: dict[str, str | bytes] = {
            "user-agent": f"otel-lens/{__version__}",
            **endpoint.headers,
            "content-type": "application/json" if self._json else "application/x-protobuf",
        }
        if endpoint.compression != "none":
            self._headers["content-encoding"] = endpoint.compression
        url, proxy = endpoint.url, _proxy(endpoint)
        self._target = f"{url.path}?{url.query}" if url.query else url.path
        for_proxy = {}
        if proxy and proxy.username:
            credentials = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
            for_proxy["proxy-authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        peer = proxy or url
        host, port = str(peer.hostname), peer.port or (443 if peer.scheme == "https" else 80)
        self._connection: http.client.HTTPConnection
        if url.scheme == "https":
            self._connection = http.client.HTTPSConnection(
                host, port, timeout=endpoint.timeout_s, context=tls.context(endpoint)
            )
            if proxy:
                self._connection.set_tunnel(str(url.hostname), url.port or 443, for_proxy)
        else:
            self._connection = http.client.HTTPConnection(host, port, timeout=endpoint.timeout_s)
            if proxy:
                self._target = url.geturl()
                self._headers.update(for_proxy)
        self._deadline = Deadline(endpoint.timeout_s)
        self._connection.response_class = self._deadline.response_class()

    def send(self, body: bytes) -> None:
        if self._endpoint.compression == "gzip":
            body = gzip.compress(body, 1)
        elif self._endpoint.compression == "deflate":
            body = zlib.compress(body, 1)
        self._check_response(*self._post(body))

    def close(self) -> None:
        self._connection.close()

    def _post(self, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        """Returns the response and the start of its body. Reconnects once if a reused connection fails."""
        kept = self._connection.sock is not None
        try:
            if not kept:
                self._deadline.restart()  # for a proxy's answer
                self._connection.connect()
            self._deadline.restart()
            pieces = self._deadline.pieces(self._connection.sock, body)
            headers = {**self._headers, "content-length": str(len(body))}
            # A server may refuse a large request and hang up without reading it. Its answer is still there.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                self._connection.request("POST", self._target, pieces, headers)
            response = self._connection.getresponse()
            answer = response.read(_RESPONSE_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:  # ValueError: a bad chunk size
            self._connection.close()
            if kept and not isinstance(error, TimeoutError):  # Servers close connections that stand idle.
                return self._post(body)
            if isinstance(error, http.client.BadStatusLine) and not isinstance(error, OSError):
                cause = f"{self._endpoint} does not answer in HTTP/1.1"
                raise ExportError(
                    "rejected", cause, "For a gRPC port, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
                ) from None
            why = quoted(getattr(error, "strerror", None) or str(error), self._endpoint)
            remedy = tls.REMEDY if isinstance(error, ssl.SSLError) else _REMEDY
            raise ExportError("unreachable", f"Cannot reach {self._endpoint}: {why}", remedy) from None
        if not response.isclosed():
            self._connection.close()
        return response, answer

    def _check_response(self, response: http.client.HTTPResponse, answer: bytes) -> None:
        """Raises ExportError unless the response says that the whole request was accepted."""
        status = response.status
        cause = f"{self._endpoint} answers {status} {quoted(response.reason, self._endpoint)}"
        if status in (429, 502, 503, 504):
            wait_s = _retry_after_s(response.getheader("retry-after", ""))
            raise ExportError("busy", cause, "Check the backend's load and log", retry_after_s=wait_s)
        if 300 <= status < 400:
            location = re.sub(r"(?<=//)[^?#]*@|[?#].*", "", response.getheader("location", ""))
            raise ExportError(
                "redirected",
                f"{cause}, to {quoted(location, self._endpoint)}",
                "Set the endpoint to the final address",
            )
        if status in (401, 403):
            raise ExportError("rejected", cause, "Check the credentials in OTEL_EXPORTER_OTLP_HEADERS")
        if status in (404, 501):
            raise ExportError("unsupported", cause, _REMEDY)
        if status >= 400:
            why = _explanation(response, answer)
            cause += f": {quoted(why, self._endpoint)}" if why else ""
            if status == 413 or (status == 400 and TOO_LARGE.search(why)):  # A Collector answers 400.
                raise ExportError("too_large", cause, TOO_LARGE_REMEDY, bad_data=True)
            raise ExportError("rejected", cause, "See the backend's log", bad_data=status in (400, 422))
        if answer and response.headers.get_content_type() == "text/html":
            raise ExportError("rejected", f"{self._endpoint} answers with a web page", _REMEDY)
        if not self._json:
            check_protobuf_response(self._endpoint, answer)
            return
        with contextlib.suppress(
            ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
        ):
            partial = json.loads(answer)["partialSuccess"]
            rejected = int(partial.get("rejectedSpans") or partial.get("rejectedDataPoints") or 0)
            raise_if_partial(self._endpoint, rejected, partial.get("errorMessage", ""))
