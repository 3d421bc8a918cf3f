"""Two users that every Linux host has, and what they can read."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

ALICE, BOB = 1, 2


def as_user(uid, command):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *command]


def readers(path):
    return [
        uid
        for uid in (ALICE, BOB)
        if subprocess.run(as_user(uid, ["cat", path]), capture_output=True).returncode == 0
    ]


@contextlib.contextmanager
def open_folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def recordings(folder):
    return list(folder.glob("*/*.jsonl"))
