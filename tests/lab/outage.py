"""The real agent, watching a client whose every connect is a span, and a backend that misbehaves."""

import contextlib
import os
import signal
import subprocess
from types import SimpleNamespace

from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from lab import lens
from lab.receiver import Answer
from lab.watching import python
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

#: Reads how many connects to make. They go to 190 ports in turn.
CLIENT = """
    import socket, sys
    for line in sys.stdin:
        for number in range(int(line)):
            with socket.socket() as client:
                client.connect_ex(("127.0.0.1", 1 + number % 190))
        print(flush=True)
"""
SETTINGS = {
    "OTEL_LENS_TCP_SLOW": "1ns",
    "OTEL_LENS_SPANS_PER_SECOND": "100000",
    "OTEL_LENS_VERDICTS_NET_CONNECT_FAIL_ENABLED": "false",
    "OTEL_LENS_VERDICTS_NET_CONNECT_SLOW_ENABLED": "false",
    "OTEL_METRIC_EXPORT_INTERVAL": "1000",
}


def throttling(protocol, seconds):
    if protocol != "grpc":
        return Answer(429, headers={"retry-after": seconds})
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
    trailer = status_pb2.Status(code=8, details=[detail]).SerializeToString()
    return Answer("RESOURCE_EXHAUSTED", headers={"grpc-status-details-bin": trailer})


def stalling(protocol, until):
    """It never accepts the request."""
    return Answer("UNAVAILABLE" if protocol == "grpc" else 503, after=until)


def redirecting(protocol):
    """gRPC has no redirect. Its clients see one as UNKNOWN."""
    return Answer("UNKNOWN") if protocol == "grpc" else Answer(307, headers={"location": "/elsewhere"})


def rejecting_one(_protocol):
    return Answer(body=ExportTraceServiceResponse(partial_success={"rejected_spans": 1}).SerializeToString())


@contextlib.contextmanager
def agent(protocol, port, *options, env=None, wrap=lambda command: command):
    """Gives `process`, `connect(count)`, `heard(text)`, `stop()` and `log`. Use a network namespace."""
    variables = {
        **os.environ,
        **SETTINGS,
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        **(env or {}),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(wrap(python(CLIENT)), **pipes) as client:

        def connect(count):
            print(count, file=client.stdin, flush=True)
            assert client.stdout.readline()

        def heard(text):
            while text not in running.log:
                line = process.stderr.readline()
                assert line, running.log
                running.log += line

        def stop():
            process.send_signal(signal.SIGTERM)
            running.log += process.stderr.read()
            assert process.wait() == 0, running.log

        connect(0)
        command = [lens.COMMAND, "agent", "--probes=tcp", f"--pid={client.pid}", *options]
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
            running = SimpleNamespace(process=process, connect=connect, heard=heard, stop=stop, log="")
            try:
                heard("ready")
                yield running
            finally:
                process.kill()
