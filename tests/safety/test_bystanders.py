"""What agents do to the processes that they watch, and to each other."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lab import backends, compile, holdings, lens
from lab.gpus import Gpus

from otel_lens import context
from otel_lens.semconv.timeline import PARTIAL
from otel_lens.workload import mappings

pytestmark = pytest.mark.usefixtures("netns")

PROBES = "--probes=+cuda,+gpu"
#: For each line, so many spans that launch, sync, connect and sleep. A line `hang` syncs until a byte comes.
APP = f"""
import json, socket, sys, time
sys.path.append({str(compile.PROGRAMS)!r})
from cuda_driver import Driver
from opentelemetry.sdk.trace import TracerProvider

tracer, driver = TracerProvider().get_tracer("test"), Driver()
server = socket.create_server(("127.0.0.1", 0), backlog=4096)
print(flush=True)
for line in sys.stdin:
    spans = []
    if line == "hang\\n":
        driver.standInHangNext(0)
        with tracer.start_as_current_span("hang"):
            print(driver.sync(), flush=True)
        continue
    for _ in range(int(line)):
        with tracer.start_as_current_span("request") as span:
            driver.launch(), driver.sync(), socket.create_connection(server.getsockname()).close()
            time.sleep(0.02)
        spans.append(format(span.context.span_id, "016x"))
    print(json.dumps(spans), flush=True)
"""


@pytest.fixture
def gpus(tmp_path):
    return Gpus(tmp_path)


@pytest.fixture
def app(netns, gpus):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = context.environment(os.environ | gpus.env)
    with subprocess.Popen([sys.executable, "-c", APP], env=env, **pipes) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        process.ask = ask
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def changed_code(pid):
    """The places in the driver's code where the process's memory differs from the file."""
    (code,) = (one for one in mappings.read(pid, b"libcuda.so") if one.executable)
    with mappings.open_file(pid, code) as file, open(f"/proc/{pid}/mem", "rb") as memory:
        original = os.pread(file.fileno(), code.end - code.start, code.offset)
        running = os.pread(memory.fileno(), len(original), code.start)
    return [at for at, (one, other) in enumerate(zip(original, running, strict=True)) if one != other]


def recorded_spans(path):
    """Of a recording that is being written."""
    whole = path.with_suffix(".whole")
    whole.write_bytes(path.read_bytes().rpartition(b"\n")[0])
    return lens.Recording(whole).all_spans


def sees_everything(app, *paths):
    """Whether each agent has by now recorded a request's launch and its whole budget."""
    app.ask(1)
    return all(
        {"cuda launch", "cuda sync", "time budget"}
        <= {s.name for s in recorded_spans(path) if s.parent_id and not s.attributes.get(PARTIAL)}
        for path in paths
    )


def exists(kind, identifier):
    with holdings.opened(kind, identifier) as fd:
        return fd is not None


def runs(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_sigkill_leaves_nothing_behind_and_the_watched_run_on(app, gpus, tmp_path):
    """An object that is pinned would still be found by its id."""
    output = tmp_path / "recording.jsonl"
    command = [lens.COMMAND, "agent", PROBES, f"--pid={app.pid}", "--output", output]
    with subprocess.Popen(command, env=os.environ | gpus.env, stderr=subprocess.PIPE) as agent:
        try:
            assert any(b"ready" in line for line in agent.stderr)
            assert backends.eventually(lambda: sees_everything(app, output))
            print("hang", file=app.stdin, flush=True)
            assert backends.eventually(lambda: hangs_in_the_driver(app.pid))
            held = {kind: holdings.identifiers(agent.pid, kind) for kind in ("prog", "link", "map")}
            (child,) = gpus.clients()
            assert all(held.values()) and changed_code(app.pid) and runs(child)
        finally:
            agent.kill()

    assert backends.eventually(lambda: not any(exists(kind, one) for kind in held for one in held[kind]))
    assert backends.eventually(lambda: not runs(child))
    assert changed_code(app.pid) == []
    app.stdin.write("x"), app.stdin.flush()
    assert app.stdout.readline() == "0\n"
    assert len(app.ask(23)) == 23
    app.stdin.close()
    assert app.wait() == 0
    assert lens.call("report", output).returncode == 0


def hangs_in_the_driver(pid):
    """Whether it waits in the stand-in's `read` of one byte."""
    call = Path(f"/proc/{pid}/syscall").read_text().split()
    return call[:2] == ["0", "0x0"] and call[3] == "0x1"


def test_two_agents_both_count_calls_and_budgets_exactly(app, gpus, tmp_path):
    folders = [tmp_path / "one", tmp_path / "other"]
    with contextlib.ExitStack() as stack:
        recordings = []
        for folder in folders:
            folder.mkdir()
            recordings.append(stack.enter_context(lens.agent(folder, PROBES, "--pid", app.pid, env=gpus.env)))
        assert backends.eventually(
            lambda: sees_everything(app, *(folder / "agent.jsonl" for folder in folders))
        )
        requests = app.ask(23)
    for recording in recordings:
        for name in ("cuda launch", "cuda sync", "tcp connect", "time budget"):
            spans = [span for span in recording.spans(name) if span.parent_id in requests]
            assert [span.parent_id for span in sorted(spans, key=lambda span: span.start)] == requests, name
            assert all(
                s.attributes.get("lens.count", 1) == 1 and not s.attributes.get(PARTIAL) for s in spans
            )
    assert changed_code(app.pid) == []
