"""What the `memory` probe adds to a context switch, a minor fault and a major fault.

Run it as root: python benchmarks/memory.py. It needs gcc.
"""

import statistics
import tempfile

import measure
from lab import compile, disks, lens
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
    def with_agent():
        with lens.agent(folder, "--probes", "memory", "--pid", program.pid):
            return measure.ask(program)

    with measure.worker(measure.pinned(*command)) as program:
        bare, watched = measure.alternate(ROUNDS, lambda: measure.ask(program), with_agent)
    before, after = statistics.median(bare), statistics.median(watched)
    print(f"{title}: {before:.0f} ns; the probe adds {after - before:.0f} ns")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, disks.loop() as disk:
        compare(scratch, "A context switch", [compile.program("switches", "cpu_switches.c")])
        compare(scratch, "A minor fault", python(FAULTS))
        compare(scratch, "A major fault on a loop device", python(FAULTS, disk.path))
