"""Slow downloads and builds, kept outside the checkout and made once however many tests ask."""

import fcntl
import os
import shutil
from pathlib import Path

ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-lens-tests"


def folder(name, fill):
    """Returns the cache's folder of that name, which `fill(folder)` makes if it is not there yet."""
    done = ROOT / name
    if not done.exists():
        ROOT.mkdir(parents=True, exist_ok=True)
        with open(ROOT / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                partial = ROOT / f"{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(done)
    return done
