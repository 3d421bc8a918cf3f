"""Workloads with network faults. They use only the loopback interface."""

import contextlib
import ctypes
import socket
import struct
import time

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27


def _bound() -> socket.socket:
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    return server


def refused(faulty: bool) -> None:
    """Connects twelve times to a port where nothing listens."""
    with _bound() as server:
        if not faulty:
            server.listen(16)
        for _ in range(12):
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection(server.getsockname()).close()


def lost_syn(faulty: bool) -> None:
    """Connects to a listener whose queue is full. It drops the SYN, which is sent again after a second."""
    with _bound() as server:
        server.listen(0 if faulty else 16)
        with socket.create_connection(server.getsockname()), socket.socket() as late:
            late.setblocking(False)
            late.connect_ex(server.getsockname())
            time.sleep(0.2)
            server.accept()[0].close()
            server.accept()[0].close()


def lossy_link(faulty: bool) -> None:
    """Sends over forty connections, each of which loses a few packets to a filter on its receiving socket."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # classic BPF: return 0
    with _bound() as server, contextlib.ExitStack() as sockets:
        server.listen(64)
        senders = [sockets.enter_context(socket.create_connection(server.getsockname())) for _ in range(40)]
        receivers = [sockets.enter_context(server.accept()[0]) for _ in senders]
        for _ in range(4):
            for sender, receiver in zip(senders, receivers, strict=True):
                program = struct.pack("HP", 1, ctypes.addressof(drop_all))
                if faulty:
                    receiver.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
                sender.sendall(b"x")
                if faulty:
                    receiver.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
            for receiver in receivers:
                receiver.recv(1)
