"""programs/tenant.py as alice, with the CUDA driver and the publisher in her closed home."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

from lab import compile, cuda, disks, lens

from otel_lens import context

COMMAND = [sys.executable, compile.PROGRAMS / "tenant.py"]
UNDER_ITS_SPANS = {"tcp connect", "cuda memcpy", "block read", "time budget"}


@contextlib.contextmanager
def running(users, variables=None):
    environment = cuda.stand_ins(users.home)
    environment["PYTHONPATH"] = str(shutil.copytree(context.FOLDER, users.home / "publisher"))
    log = users.folder / "requests"
    with (
        disks.loop() as disk,
        open(disk.path, "rb") as device,
        log.open("w") as requests,
        subprocess.Popen(
            [*users.alice, *COMMAND, str(device.fileno())],
            env=environment | (variables or {}),
            pass_fds=[device.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=requests,
        ) as process,
    ):
        assert process.stdout.readline(), log.read_text()
        yield SimpleNamespace(pid=process.pid, requests=lambda: set(log.read_text().split()))


def correlated(recording, requests):
    """The names of the spans that lie under those of the application."""
    return {span.name for span in recording.all_spans if span.parent_id in requests}


def wait_for(path, condition):
    """Reads a recording as it grows."""
    deadline = time.monotonic() + 280
    while True:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            if condition(recording := lens.Recording(path)):
                return recording
            assert time.monotonic() < deadline, {span.name for span in recording.all_spans}
        assert time.monotonic() < deadline + 10, f"{path} cannot be read"
        time.sleep(0.3)
