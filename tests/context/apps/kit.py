"""What the applications share: a plain SDK, and the thread context as a probe would read it."""

import ctypes
import os
import struct

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

provider = TracerProvider(resource=Resource.create({"service.name": "checkout"}))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("test")


def mapped(name):
    with open("/proc/self/maps") as maps:
        return [line.split() for line in maps if name in line]


(LIBRARY,) = {fields[5] for fields in mapped("/native.so")}
_library = ctypes.CDLL(LIBRARY)


def slot():
    """The calling thread's `otel_thread_ctx_v1`."""
    return ctypes.c_void_p.in_dll(_library, "otel_thread_ctx_v1")


def published(of=None):
    address = (slot() if of is None else of).value
    if not address:
        return None
    trace_id, span_id, valid, flags, size = struct.unpack("16s8sBBH", ctypes.string_at(address, 28))
    assert size == 0
    return (int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big"), flags) if valid == 1 else None


def ids(span):
    context = span.get_span_context()
    return context.trace_id, context.span_id, context.trace_flags


checks = []


def expect(span, of=None):
    """Also remembers the outcome, since loops and threads swallow what their callbacks raise."""
    found, wanted = published(of), span and ids(span)
    checks.append(found == wanted)
    assert found == wanted, f"published {found}, not {wanted}"


def done():
    assert checks and all(checks), f"{checks.count(False)} of {len(checks)} checks failed"
    print("ok")


def in_child(function, fork=os.fork):
    pid = fork()
    if pid == 0:
        try:
            function()
        except BaseException:
            __import__("traceback").print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    return pid
