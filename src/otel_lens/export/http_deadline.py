"""Limits the time of a whole HTTP exchange. A socket's own timeout begins anew with each byte that moves."""

import http.client
import io
import socket
import time
from collections.abc import Iterator
from typing import Any

#: One TLS record, which is the most that a TLS socket sends under one timeout.
_PIECE_BYTES = 16 * 1024


class Deadline:
    """The time by which a request must be sent and its answer read. Past it, both raise TimeoutError."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._at = 0.0

    def restart(self) -> None:
        """Allows the whole timeout from now."""
        self._at = time.monotonic() + self._timeout_s

    def limit(self, connection: socket.socket) -> None:
        """Gives the socket's next operation the time that is left."""
        if (left_s := self._at - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        connection.settimeout(left_s)

    def pieces(self, connection: socket.socket, body: bytes) -> Iterator[bytes]:
        """Returns a request's body in pieces, for `http.client` to send by the deadline."""

        def piece(start: int) -> bytes:
            self.limit(connection)
            return body[start : start + _PIECE_BYTES]

        self.limit(connection)  # for the headers
        return map(piece, range(0, len(body), _PIECE_BYTES))

    def response_class(self) -> type[http.client.HTTPResponse]:
        """Returns a class of responses that read by the deadline."""
        deadline = self

        class Response(http.client.HTTPResponse):
            def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
                super().__init__(sock, *args, **kwargs)
                self.fp = io.BufferedReader(_Reader(self.fp, sock, deadline))

        return Response


class _Reader(io.RawIOBase):
    """Reads a socket's file, with the deadline applied to each read."""

    def __init__(self, file: io.BufferedReader, connection: socket.socket, deadline: Deadline) -> None:
        self._file, self._connection, self._deadline = file, connection, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._deadline.limit(self._connection)
        return self._file.raw.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()
