"""A stub resolver, and a program that looks names up through a private copy of a C library."""

import contextlib
import functools
import os
import platform
import shutil
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

from lab import compile

SLOW_S = 0.15
_ANSWER = b"\xc0\x0c" + struct.pack("!HHIH4B", 1, 1, 0, 4, 127, 0, 0, 9)
_SERVFAIL, _NXDOMAIN = 2, 3


def reply(query):
    """By a word in the name: `good` has an address, `slow` has one in a while, and `broken` fails."""
    question = query[12 : query.index(0, 12) + 5]
    time.sleep(SLOW_S * (b"slow" in question))
    known = b"good" in question or b"slow" in question
    status = 0 if known else _SERVFAIL if b"broken" in question else _NXDOMAIN
    return query[:2] + struct.pack("!5H", 0x8180 | status, 1, known, 0, 0) + question + _ANSWER * known


@contextlib.contextmanager
def resolver():
    """Call it in a network namespace of your own."""
    assert os.readlink("/proc/thread-self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))

        def serve():
            while (asked := server.recvfrom(512))[0]:
                server.sendto(reply(asked[0]), asked[1])

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            server.sendto(b"", server.getsockname())
            thread.join()


@functools.cache
def etc():
    folder = compile.folder() / "etc"
    folder.mkdir()
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\nsearch .\noptions timeout:30 attempts:1\n")
    (folder / "nsswitch.conf").write_text("hosts: dns\n")
    return folder


@functools.cache
def looker(libc):
    """The command. It is checked, unwatched, to map no C library but its own copy."""
    folder, machine = compile.folder() / libc, platform.machine()
    folder.mkdir()
    if libc == "musl":
        copy = shutil.copy(f"/lib/ld-musl-{machine}.so.1", folder)
        flags, compiler = f"-Wl,--dynamic-linker={copy}", ("musl-gcc",)
    else:
        copy = shutil.copy(f"/lib/{machine}-linux-gnu/libc.so.6", folder)
        flags, compiler = f"-Wl,-rpath={folder}", (*compile.GCC, "-fexceptions")
    command = [compile.program(f"lookups-{libc}", "dns_lookups.c", flags, compiler=compiler), etc()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trial:
        assert trial.stdout.readline()
        mapped = Path(f"/proc/{trial.pid}/maps").read_text().split()
    assert {path for path in mapped if "/libc." in path or "/ld-musl" in path} == {copy}
    return command


@contextlib.contextmanager
def attached(watch, libc):
    """The program, running, once the probe has found its library."""
    with watch.start(looker(libc), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        watch.until(lambda _: process.pid in watch.probe("dns").libraries.users())
        yield process
