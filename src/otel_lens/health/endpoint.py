"""Serves /healthz and /readyz from a separate thread, so that they answer while the main loop is stalled.

`http.server` would spend a thread and megabytes on each client. Here all clients share one thread, and there
are limits on their number, the size and duration of a request, and how often the thread runs.
"""

import contextlib
import json
import select
import socket
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from otel_lens.health.vitals import Vitals
from otel_lens.model import LensError

STALLED_S = 30
MOST_CLIENTS = 32
MOST_REQUEST_BYTES = 8192
CLIENT_TIMEOUT_S = 5
#: Each pass accepts one new client at most, and then sleeps this long to leave the GIL to the main loop.
_PAUSE_S = 0.005
_SEND_BUFFER = 1 << 16


@dataclass
class _Client:
    connection: socket.socket
    deadline: float
    request: bytes = b""


class HealthServer:
    """Listens at once, and serves until the process ends. It reports `starting` until `vitals` is set."""

    def __init__(self, host: str, port: int) -> None:
        self.vitals: Vitals | None = None
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._server = socket.create_server((host, port), family=family)
        except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
            raise LensError(
                f"The health endpoint cannot listen on port {port} of {host}: {error}",
                "Set `health.listen` to a free port, on an address of this host",
            ) from None
        self._server.setblocking(False)
        # Accepted sockets inherit this size, so a whole answer is sent without waiting for the client to
        # read.
        self._server.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        #: By descriptor, oldest first.
        self._clients: dict[int, _Client] = {}
        self._waiting = select.poll()
        self._waiting.register(self._server, select.POLLIN)
        threading.Thread(target=self._serve, name="health", daemon=True).start()

    def _serve(self) -> None:
        while True:
            for fd, _ in self._waiting.poll(1000 if self._clients else None):
                if fd in self._clients:
                    self._read(fd)
                else:
                    self._accept()
            # The oldest client is dropped first, so that idle connections cannot lock a real check out.
            for fd, client in list(self._clients.items()):
                if len(self._clients) > MOST_CLIENTS or client.deadline < time.monotonic():
                    self._disconnect(fd)
            time.sleep(_PAUSE_S)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._server.accept()
            connection.setblocking(False)
            self._clients[connection.fileno()] = _Client(connection, time.monotonic() + CLIENT_TIMEOUT_S)
            self._waiting.register(connection, select.POLLIN)

    def _read(self, fd: int) -> None:
        """Reads what a client has sent, and answers and disconnects it once its request is complete."""
        client = self._clients[fd]
        with contextlib.suppress(OSError):
            more = client.connection.recv(MOST_REQUEST_BYTES - len(client.request))
            client.request += more
            if b"\n\n" in client.request.replace(b"\r", b""):
                client.connection.send(self._answer(client.request))
            elif more and len(client.request) < MOST_REQUEST_BYTES:
                return
        self._disconnect(fd)

    def _disconnect(self, fd: int) -> None:
        self._waiting.unregister(fd)
        self._clients.pop(fd).connection.close()

    def _answer(self, request: bytes) -> bytes:
        """Returns the whole HTTP response to a request."""
        method, _, rest = request.partition(b" ")
        path = rest.partition(b" ")[0].partition(b"?")[0]
        if method in (b"GET", b"HEAD") and path in (b"/healthz", b"/readyz"):
            report = self._report()
            healthy = report["status"] == "ok" or (report["status"] == "starting" and path == b"/healthz")
            status = HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE
        else:
            status, report = HTTPStatus.NOT_FOUND, {"error": "Ask for GET /healthz or GET /readyz"}
        body = json.dumps(report) + "\n"
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return (head if method == b"HEAD" else head + body).encode()

    def _report(self) -> dict[str, Any]:
        if not self.vitals:
            return {"status": "starting"}
        quiet_s = time.monotonic() - self.vitals.ticked
        status = "stalled" if quiet_s > STALLED_S else "ok"
        return {"status": status, "seconds_since_tick": round(quiet_s, 1), **self.vitals.describe()}
