"""How long `otel-lens --help` takes, beside a Python that does nothing."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import measure
from lab import lens
from measure import Row, Target

import otel_lens

PAIRS = 21


def seconds(*command):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def rows():
    compileall.compile_dir(Path(otel_lens.__file__).parent, quiet=2)  # as pip does
    ours, bare = measure.alternate(
        PAIRS, lambda: seconds(lens.COMMAND, "--help"), lambda: seconds(sys.executable, "-c", "pass")
    )
    beside = f"`python -c pass`: {statistics.median(bare):.3f} s"
    yield Row(
        "`otel-lens --help`", beside, measure.median(ours, "{:.3f} s"), Target("under", 0.15), "wall time"
    )


if __name__ == "__main__":
    measure.show(rows())
