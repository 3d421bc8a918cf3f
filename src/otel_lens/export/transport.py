"""What carries a request, and how that can fail."""

from typing import Literal, Protocol

from otel_lens.model import LensError
from otel_lens.model.text import printable

#: `unreachable` and `busy` are tried again. The others lose the request.
ExportErrorReason = Literal["unreachable", "busy", "rejected", "redirected", "unsupported", "write_failed"]


class ExportError(LensError):
    def __init__(
        self,
        reason: ExportErrorReason,
        cause: str,
        remedy: str,
        *,
        retry_after_s: float = 0,
        items: int | None = None,
    ) -> None:
        super().__init__(cause, remedy)
        self.reason = reason
        self.retry_after_s = retry_after_s
        #: How many spans or points were lost, if not all.
        self.items = items


class Transport(Protocol):
    def send(self, body: bytes) -> None:
        """Raises Failure."""

    def close(self) -> None:
        """Called once no `send` is under way."""


def quoted(message: str) -> str:
    """A backend's words, fit for one log line."""
    return printable(message.strip()[:200]).rstrip(".")


def raise_if_partial(where: object, rejected: int, message: str) -> None:
    if rejected > 0 or message:
        what = f"rejected {rejected} of a request's items" if rejected > 0 else "warns"
        cause = f"{where} {what}: {quoted(message) or 'no reason given'}"
        raise ExportError("rejected", cause, "See the backend's log and limits", items=max(rejected, 0))


def check_protobuf_response(where: object, body: bytes) -> None:
    if body in (b"", b"\n\0"):  # Plain success, which needs no protobuf runtime.
        return
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        partial = ExportTraceServiceResponse.FromString(body).partial_success  # The same for every signal.
    except DecodeError:
        return
    raise_if_partial(where, partial.rejected_spans, partial.error_message)
