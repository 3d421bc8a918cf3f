"""What the `memory` probe adds to a context switch, a minor fault and a major fault.

Run it as root: python benchmarks/memory.py. It needs gcc.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lab import compile, disks, lens
from lab.cpu import CPUS
from lab.watching import python

ROUNDS = 3

#: For each line of input, prints the CPU time of one fault in nanoseconds, from the quickest burst.
FAULTS = """
    import mmap, os, sys, time
    file, pages = os.open(sys.argv[1], os.O_RDONLY) if sys.argv[1:] else -1, 1000
    def burst():
        if file >= 0:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file, pages * mmap.PAGESIZE, prot=mmap.PROT_READ) as mapped:
            mapped.madvise(mmap.MADV_RANDOM)
            start = time.thread_time_ns()
            mapped[:: mmap.PAGESIZE]
            return (time.thread_time_ns() - start) / pages
    for _ in sys.stdin:
        print(min(burst() for _ in range(20)), flush=True)
"""


def compare(folder, title, command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["taskset", "-c", str(CPUS[-1]), *command], **pipes) as program:

        def measure():
            program.stdin.write(b"\n")
            return float(program.stdout.readline())

        bare, watched = [], []
        for _ in range(ROUNDS):
            bare.append(measure())
            with lens.agent(folder, "--probes", "memory", "--pid", program.pid):
                watched.append(measure())
    before, after = statistics.median(bare), statistics.median(watched)
    print(f"{title}: {before:.0f} ns; the probe adds {after - before:.0f} ns")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, disks.loop() as disk:
        compare(scratch, "A context switch", [compile.program("switches", "cpu_switches.c")])
        compare(scratch, "A minor fault", python(FAULTS))
        compare(scratch, "A major fault on a loop device", python(FAULTS, disk.path))
