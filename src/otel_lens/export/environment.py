"""Reads the standard OTEL_* variables.

The SDK only logs a bad value, and would log secrets with it. Here a bad value raises LensError.
"""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

from otel_lens.model import LensError

log = logging.getLogger(__name__)

#: What OpenTelemetry calls a signal. It has nothing to do with the folders of signals/.
OtlpSignal = Literal["traces", "metrics"]
OTLP_SIGNALS: tuple[OtlpSignal, ...] = ("traces", "metrics")

_OTLP = "OTEL_EXPORTER_OTLP"
_MAX_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Endpoint:
    """Where and how to send traces, or metrics."""

    otlp_signal: OtlpSignal
    protocol: str
    #: Its scheme is `https` wherever TLS is used, for gRPC too.
    url: SplitResult
    headers: dict[str, bytes] = field(repr=False)
    compression: str
    timeout_s: float
    certificate: Path | None
    client_certificate: Path | None
    client_key: Path | None

    @property
    def is_local(self) -> bool:
        """Whether it is on loopback, where no proxy could reach it."""
        return self.url.hostname in ("localhost", "127.0.0.1", "::1")

    def __str__(self) -> str:
        return self.url._replace(query="").geturl()  # A query may hold a token.


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _name(otlp_signal: OtlpSignal, option: str) -> str:
    """Returns the variable that decides an option: the traces' or metrics' own if set, else the general."""
    specific = f"{_OTLP}_{otlp_signal.upper()}_{option}"
    return specific if _get(specific) else f"{_OTLP}_{option}"


def _choice(name: str, default: str, *others: str) -> str:
    value = _get(name).lower() or default
    if value not in (default, *others):
        raise LensError(f"{name} is {_get(name)!r}", f"Set it to one of {', '.join((default, *others))}")
    return value


def _milliseconds(name: str, default: float) -> float:
    if _get(name) and not re.fullmatch(r"\d{1,10}(\.\d+)?", _get(name)):
        raise LensError(f"{name} is {_get(name)!r}", "Set it to a number of milliseconds, such as 10000")
    return float(_get(name) or default)


def _pairs(name: str, key_pattern: str, value_pattern: bytes) -> dict[str, bytes]:
    """Parses a variable that lists percent-encoded key=value pairs. Errors never show the values."""
    pairs = {}
    for position, entry in enumerate(_get(name).split(","), 1):
        key, equals, text = (part.strip() for part in entry.partition("="))
        value = unquote_to_bytes(os.fsencode(text))
        if equals and re.fullmatch(key_pattern, unquote(key)) and re.fullmatch(value_pattern, value):
            pairs[unquote(key)] = value
        elif entry.strip():
            raise LensError(
                f"Entry {position} of {name} is not a valid key=value pair",
                "Separate pairs with commas, write a comma in a value as %2C, and use no control characters",
            )
    return pairs


def _headers(name: str, grpc: bool) -> dict[str, bytes]:
    key, value = (r"[\w.-]+", rb"[ -~]*") if grpc else (r"[\w!#$%&'*+.^`|~-]+", rb"[\t -~\x80-\xff]*")
    return {key.lower(): value for key, value in _pairs(name, f"(?a){key}", value).items()}


def _timeout_s(name: str) -> float:
    """Returns a timeout variable's value in seconds. 0 means the longest allowed."""
    value = _milliseconds(name, 10_000)
    # The specification says milliseconds, but a Python application that shares the variable reads it as
    # seconds. No export fits in under 100 ms, so such a value is taken as seconds too.
    seconds = value if value < 100 else value / 1000
    return min(seconds or _MAX_TIMEOUT_S, _MAX_TIMEOUT_S)


def _file(name: str) -> Path | None:
    if not _get(name):
        return None
    if not (os.path.isfile(_get(name)) and os.access(_get(name), os.R_OK)):
        raise LensError(f"{name} names {_get(name)!r}, which cannot be read", "Set it to a readable PEM file")
    return Path(_get(name))


def _url(otlp_signal: OtlpSignal, grpc: bool) -> SplitResult:
    """Returns the URL to send to. Over HTTP, the general endpoint gains `/v1/traces` or `/v1/metrics`."""
    name = _name(otlp_signal, "ENDPOINT")
    example = f"localhost:{4317 if grpc else 4318}"
    text = _get(name) or f"http://{example}"
    if grpc and "://" not in text:
        insecure = _choice(_name(otlp_signal, "INSECURE"), "false", "true") == "true"
        text = f"{'http' if insecure else 'https'}://{text}"
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and (url.hostname or "").encode("idna") and url.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch("[!-~]+", text):
        shown = re.sub(r"[^/]*@|\?.*", "", _get(name))
        raise LensError(f"{name} is {shown!r}, which is not a URL", f"Write it like http://{example}")
    if "@" in url.netloc:
        raise LensError(f"{name} holds a user name", f"Put credentials in {_OTLP}_HEADERS")
    if grpc:
        return url._replace(path="", query="")
    if name == f"{_OTLP}_ENDPOINT":
        return url._replace(path=f"{url.path.rstrip('/')}/v1/{otlp_signal}")
    return url._replace(path=url.path or "/")


def _endpoint(otlp_signal: OtlpSignal) -> Endpoint:
    protocol = _choice(_name(otlp_signal, "PROTOCOL"), "http/protobuf", "http/json", "grpc")
    certificate, key = _name(otlp_signal, "CLIENT_CERTIFICATE"), _name(otlp_signal, "CLIENT_KEY")
    if _get(key) and not _get(certificate):
        raise LensError(f"{key} is set without {certificate}", "Set both, or neither")
    return Endpoint(
        otlp_signal,
        protocol,
        _url(otlp_signal, protocol == "grpc"),
        _headers(_name(otlp_signal, "HEADERS"), protocol == "grpc"),
        _choice(_name(otlp_signal, "COMPRESSION"), "none", "gzip", "deflate"),
        _timeout_s(_name(otlp_signal, "TIMEOUT")),
        _file(_name(otlp_signal, "CERTIFICATE")),
        _file(certificate),
        _file(key),
    )


def _wanted(otlp_signal: OtlpSignal) -> bool:
    """Returns whether traces, or metrics, are to be sent. Warns if only other exporters are named."""
    name = f"OTEL_{otlp_signal.upper()}_EXPORTER"
    exporters = {word.strip() for word in (_get(name).lower() or "otlp").split(",")}
    if not any(word.startswith("otlp") or word == "none" for word in exporters):
        log.warning(
            "No %s are sent, because %s is %r. Add otlp to it to send them.", otlp_signal, name, _get(name)
        )
    chosen = any(word.startswith("otlp") for word in exporters)
    return chosen and bool(_get(_name(otlp_signal, "ENDPOINT")) or not endpoint_is_set())


def endpoint_is_set() -> bool:
    """Returns whether any variable names an OTLP endpoint."""
    return any(_get(_name(otlp_signal, "ENDPOINT")) for otlp_signal in OTLP_SIGNALS)


def endpoints() -> list[Endpoint]:
    """Returns an endpoint for traces and one for metrics, leaving out either that is not to be sent.

    The default endpoint is used only when no endpoint at all is set.
    """
    if _get("OTEL_SDK_DISABLED").lower() == "true":
        return []
    return [_endpoint(otlp_signal) for otlp_signal in OTLP_SIGNALS if _wanted(otlp_signal)]


def resource_attributes() -> dict[str, str]:
    """Returns the attributes in OTEL_RESOURCE_ATTRIBUTES."""
    pairs = _pairs("OTEL_RESOURCE_ATTRIBUTES", ".+", rb"(?s).*")
    return {key: value.decode(errors="replace") for key, value in pairs.items()}


def metric_interval_s(default: float) -> float:
    """Returns OTEL_METRIC_EXPORT_INTERVAL in seconds, or `default` if it is not set."""
    return _milliseconds("OTEL_METRIC_EXPORT_INTERVAL", default * 1000) / 1000


def prefers_delta() -> bool:
    """Returns whether counters and histograms are to be sent as deltas rather than running totals."""
    name = f"{_OTLP}_METRICS_TEMPORALITY_PREFERENCE"
    return _choice(name, "cumulative", "delta", "lowmemory") != "cumulative"
