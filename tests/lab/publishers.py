"""Publishers that share no code with ours: a C program in each TLS model, and a ddtrace application.

with publishers.start("tlsdesc_dynamic") as publisher:
    publisher.publish("checkout")
    span = publisher.span(thread=1)
    publisher.connect(port, thread=1)
"""

import contextlib
import os
import platform
import struct
import subprocess
import sys
from typing import NamedTuple

from lab import compile
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

HOME_NETWORK = os.readlink("/proc/thread-self/ns/net")
ARM = platform.machine() == "aarch64"
DESCRIPTORS = "-mtls-dialect=desc" if ARM else "-mtls-dialect=gnu2"
TRADITIONAL = "-mtls-dialect=trad" if ARM else "-mtls-dialect=gnu"
BIG = "-DTOO_BIG_FOR_STATIC_TLS"
SYMBOLIC = "-Wl,-Bsymbolic"
INITIAL_EXEC = "-ftls-model=initial-exec"
EXPORT = "-Wl,--export-dynamic-symbol=otel_thread_ctx_v1"


class Build(NamedTuple):
    holder: str  # "program", or a library that is "linked" or "loaded"
    flags: tuple[str, ...]
    compiler: tuple[str, ...] = compile.GCC


MUSL = ("musl-gcc",)
BUILDS = {
    "tlsdesc_linked": Build("linked", (DESCRIPTORS,)),
    "tlsdesc_static": Build("loaded", (DESCRIPTORS,)),
    "tlsdesc_dynamic": Build("loaded", (DESCRIPTORS, BIG)),
    "tlsdesc_protected": Build("loaded", (DESCRIPTORS, BIG, "-fvisibility=protected")),
    "general_dynamic_linked": Build("linked", (TRADITIONAL,)),
    "general_dynamic_loaded": Build("loaded", (TRADITIONAL, "-Wl,--hash-style=sysv")),
    "general_dynamic_protected": Build("loaded", (TRADITIONAL, "-fvisibility=protected")),
    "initial_exec_linked": Build("linked", (INITIAL_EXEC,)),
    "initial_exec_loaded": Build("loaded", (INITIAL_EXEC, SYMBOLIC)),
    "local_exec_pie": Build("program", (EXPORT, "-fPIE", "-pie")),
    "local_exec_no_pie": Build("program", (EXPORT, "-fno-pie", "-no-pie")),
    "local_exec_static": Build("program", (EXPORT, "-fPIE", "-static-pie")),
    "musl_tlsdesc_linked": Build("linked", (DESCRIPTORS,), MUSL),
    "musl_tlsdesc_loaded": Build("loaded", (DESCRIPTORS,), MUSL),
    "musl_general_dynamic": Build("loaded", (TRADITIONAL,), MUSL),
    "musl_local_exec": Build("program", (EXPORT,), MUSL),
}


class Span(NamedTuple):
    trace_id: str
    span_id: str
    flags: int = 1


def library(build):
    _, flags, compiler = BUILDS[build]
    return compile.library(f"lib{build}.so", "publisher_tls.c", *flags, compiler=compiler)


def command(build):
    """The program and its arguments. More commands may follow as arguments: see publisher.c."""
    holder, flags, compiler = BUILDS[build]
    if holder == "loaded":
        loader = compile.program(
            f"loader_{compiler[0]}", "publisher.c", "-DLOADS_LIBRARY", "-ldl", compiler=compiler
        )
        return [str(loader), f"load {library(build)}"]
    parts = ("publisher_tls.c", *flags) if holder == "program" else (library(build),)
    return [str(compile.program(build, "publisher.c", *parts, compiler=compiler))]


def field(number, data):
    """One length-delimited protobuf field."""
    size, prefix = len(data), bytes([number << 3 | 2])
    while size > 127:
        prefix, size = prefix + bytes([size & 127 | 128]), size >> 7
    return prefix + bytes([size]) + data


def payload(service="publisher", schema="tlsdesc_v1_dev", attributes=None):
    def pair(key, text):
        return KeyValue(key=key, value=AnyValue(string_value=text))

    pairs = [pair(*item) for item in {"service.name": service, **(attributes or {})}.items()]
    announcement = field(2, pair("threadlocal.schema_version", schema).SerializeToString()) if schema else b""
    return field(1, Resource(attributes=pairs).SerializeToString()) + announcement


class Publisher:
    """Each method returns once the program has done it. Thread 0 is the main thread."""

    def __init__(self, process):
        self.process = process
        ready, pid = self.answer().split()
        assert ready == "ready"
        self.pid = int(pid)  # in its own PID namespace

    def answer(self):
        line = self.process.stdout.readline()
        assert line, f"the publisher ended with status {self.process.wait()}"
        return line.strip()

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.answer()

    def publish(self, service="publisher", *, fault="none", **more):
        """`fault` is none, torn, oversized, version, signature or unmapped. `more` goes to `payload`."""
        self.ask(f"publish {fault} {payload(service, **more).hex()}")

    def span(self, thread=0, *, sampled=True, valid=1):
        span = Span(os.urandom(16).hex(), os.urandom(8).hex(), int(sampled))
        self.ask(f"on {thread} span {span.trace_id} {span.span_id} {span.flags} {valid}")
        return span

    def end_span(self, thread=0):
        self.ask(f"on {thread} point 0")

    def point_at_unmapped_memory(self, thread=0):
        self.ask(f"on {thread} point 8")

    def connect(self, port, thread=0):
        """Connects to 127.0.0.1. Returns errno, or 0."""
        return int(self.ask(f"on {thread} connect {port}"))

    def where(self, thread=0):
        """The thread's id and its thread pointer."""
        return tuple(map(int, self.ask(f"on {thread} where").split()))

    def current_span(self, location, thread=0):
        """Follows a `TlsLocation` as a probe does."""
        base = self.where(thread)[1]
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:

            def word(address):
                return struct.unpack("q", os.pread(memory.fileno(), 8, address))[0]

            if dtv := location.dtv:
                vector = word(base + dtv.pointer_offset)
                if word(vector) < dtv.minimum or (base := word(vector + dtv.slot_offset)) in (0, -1):
                    return None
            if not (record := word(base + location.offset)):
                return None
            trace_id, span_id, valid, flags = struct.unpack("16s8sBB", os.pread(memory.fileno(), 26, record))
        return Span(trace_id.hex(), span_id.hex(), flags) if valid == 1 else None


class DdtracePublisher(Publisher):
    """It publishes by itself, and knows `span`, `end_span`, `connect` and `where`."""

    def span(self, thread=0, *, sampled=True):
        return Span(*self.ask(f"on {thread} span {int(sampled)}").split(), int(sampled))

    def end_span(self, thread=0):
        self.ask(f"on {thread} end")


@contextlib.contextmanager
def running(arguments, kind=Publisher, **options):
    """Closes the program's input at the end, which makes it exit."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes, **options) as process:
        try:
            yield kind(process)
        except BaseException:
            process.kill()
            raise


@contextlib.contextmanager
def start(build, *, prefix=(), **options):
    """`prefix` is a command to run it under, such as `otel-lens run --`. `options` go to Popen."""
    arguments = command(build)
    with running([*prefix, *arguments], **options) as publisher:
        for _ in arguments[1:]:
            publisher.answer()
        yield publisher


def start_ddtrace(service="traced-by-ddtrace", *, prefix=()):
    """Needs the `netns` fixture."""
    assert os.readlink("/proc/thread-self/ns/net") != HOME_NETWORK
    settings = {
        "DD_SERVICE": service,
        "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
        "DD_REMOTE_CONFIGURATION_ENABLED": "false",
        "DD_CRASHTRACKING_ENABLED": "false",
        "DD_TRACE_STATS_COMPUTATION_ENABLED": "false",
        "DD_TRACE_STARTUP_LOGS": "false",
    }
    application = compile.PROGRAMS / "publisher_ddtrace.py"
    return running([*prefix, sys.executable, application], DdtracePublisher, env=os.environ | settings)
