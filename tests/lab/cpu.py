"""Programs that crowd a CPU, and a judge of what the `cpu` probe sees of them."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
import zlib
from collections import Counter

from lab import cache, compile
from lab.watching import Seen

from otel_lens.model import Owner, Workload
from otel_lens.semconv.cpu import WAIT
from otel_lens.verdicts.judge import Judge

CPUS = sorted(os.sched_getaffinity(0))


def built():
    """Kept between runs, as compiling in a guest is slow."""

    def fill(folder):
        for name, flags in (("app", ()), ("hog", ()), ("openmp", ("-fopenmp",))):
            shutil.copy(compile.program(name, "cpu_load.c", *flags), folder)

    return cache.folder(f"cpu-load-{zlib.crc32((compile.PROGRAMS / 'cpu_load.c').read_bytes()):x}", fill)


def load(work, threads=1, seconds=0, *, name="app"):
    return [str(built() / name), work, str(threads), str(seconds)]


def pinned(command, cpus=1):
    """On the last CPUs, and ahead of whatever else the machine runs. It gets a session of its own, since
    a kernel with autogroups weighs sessions first."""
    ahead = 'echo -10 2>/dev/null >/proc/self/autogroup; exec nice -n -10 "$@"'
    return ["setsid", "sh", "-c", ahead, "sh", "taskset", "-c", ",".join(map(str, CPUS[-cpus:])), *command]


@contextlib.contextmanager
def running(command, start=subprocess.Popen, **options):
    """Ends the process afterwards, and its children too if it is pinned. `watch.start` has it watched."""
    ended, alive = os.pipe()
    with open(ended) as all_gone, start(command, pass_fds=[alive], **options) as process:
        os.close(alive)
        try:
            yield process
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            all_gone.read()


def judged(watch, enough):
    """Ticks until `enough(seen)`. The verdicts are in `seen.verdicts`, and by kind in `seen.alarms`."""
    judge = Judge(watch.settings, Owner(Workload("agent", "agent", {})), whole_life=True)
    seen, deadline = Seen(0, 0), time.monotonic() + 60
    seen.verdicts, seen.alarms = [], {}

    def hear(verdicts):
        seen.verdicts += verdicts
        seen.alarms |= {verdict.kind: verdict for verdict in verdicts if verdict.level != "ok"}

    while not enough(seen):
        assert time.monotonic() < deadline, seen.verdicts
        time.sleep(0.5)
        batch = watch.read()
        seen.add(batch)
        hear(judge.observe(batch))
    hear(judge.finish())
    return seen


def facts(seen, kind):
    return [fact for fact in seen.facts if isinstance(fact, kind)]


def waited(seconds):
    """Holds once the programs have waited that long, over enough ticks for their pools to be looked at."""

    def enough(seen):
        ticks = Counter(tally.owner for tally in seen.of(WAIT) if _is_program(tally.owner))
        return (
            max(ticks.values(), default=0) >= 3
            and seen.total(WAIT, owner=_is_program).busy_ns >= seconds * 1e9
        )

    return enough


def _is_program(owner):
    """In a guest, the commands that lead up to it take seconds."""
    return owner.executable not in ("setsid", "dash", "sh", "nice", "taskset")
