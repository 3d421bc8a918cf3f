"""An application traced by ddtrace, which knows nothing of otel-lens. It is driven as publisher.c is."""

import collections
import ctypes
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ddtrace.constants import MANUAL_DROP_KEY, MANUAL_KEEP_KEY
from ddtrace.trace import TraceFilter, tracer

SYS_ARCH_PRCTL, ARCH_GET_FS = 158, 0x1003


class ExportNothing(TraceFilter):
    def process_trace(self, trace):
        return None


def span(sampled):
    started = tracer.start_span("request")
    started.set_tag(MANUAL_KEEP_KEY if int(sampled) else MANUAL_DROP_KEY)
    tracer.context_provider.activate(started)
    return f"{started.trace_id:032x} {started.span_id:016x}"


def end():
    tracer.current_span().finish()
    return "ok"


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(10_000))


def request():
    """It computes before its only wait and after it."""
    ids = span(1)
    burn(0.2)
    time.sleep(0.2)
    burn(0.2)
    end()
    return ids


def connect(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(port)))


def where():
    pointer = ctypes.c_ulong()
    ctypes.CDLL(None).syscall(SYS_ARCH_PRCTL, ARCH_GET_FS, ctypes.byref(pointer))
    return f"{threading.get_native_id()} {pointer.value}"


tracer.configure(trace_processors=[ExportNothing()])
threads = collections.defaultdict(lambda: ThreadPoolExecutor(1))
print("ready", os.getpid(), flush=True)
for line in sys.stdin:
    _, thread, verb, *arguments = line.split()
    action = {"span": span, "end": end, "connect": connect, "where": where, "request": request}[verb]
    print(
        action(*arguments) if thread == "0" else threads[thread].submit(action, *arguments).result(),
        flush=True,
    )
