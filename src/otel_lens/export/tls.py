"""Loads an endpoint's certificates. This is done at start-up, so that a bad one is reported at once."""

import ssl

from otel_lens.export.environment import Endpoint
from otel_lens.model import LensError

REMEDY = (
    "Check that the receiver speaks TLS, that OTEL_EXPORTER_OTLP_CERTIFICATE names its authority, "
    "and whether it wants a client certificate"
)


def context(endpoint: Endpoint) -> ssl.SSLContext:
    """Returns the TLS context for an endpoint. Raises LensError if a certificate or key cannot be loaded."""
    try:
        loaded = ssl.create_default_context(cafile=endpoint.certificate)
    except OSError:
        raise LensError(
            f"{endpoint.certificate} holds no certificate", "Set OTEL_EXPORTER_OTLP_CERTIFICATE to a PEM file"
        ) from None
    if endpoint.client_certificate:
        try:
            loaded.load_cert_chain(endpoint.client_certificate, endpoint.client_key, password="")
        except OSError:
            raise LensError(
                f"The client certificate {endpoint.client_certificate} cannot be loaded with its key",
                "Set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY to PEM files "
                "that belong together, with no passphrase",
            ) from None
    return loaded
