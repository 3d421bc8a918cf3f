import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
from lab import cgroups, disks, filesystems, lens, memory
from lab.cpu import judged, running
from lab.memory import MIB
from lab.watching import python

from otel_lens.semconv.memory import CAUSE, MAJOR_FAULT, READ_AGAIN, READ_IN, RECLAIM

PROBES = "memory,block"
FOREVER = 10**9

pytestmark = pytest.mark.system


@pytest.fixture
def disk():
    with disks.loop() as disk:
        yield disk


def ended(watch, command):
    """What a command caused, and its major faults as /proc has them."""
    with watch.start(command) as process:
        assert os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT).si_status == 0
        return watch.read(), int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[9])


def lost(event, seconds):
    return lambda seen: seen.total(event).busy_ns >= seconds * 1e9 and seen.duration_ns >= 1.5e9


@pytest.mark.portable
def test_major_faults_equal_proc_stat(watch, disk):
    seen, counted = ended(watch, memory.faults(disk.path, 101, rounds=3))
    assert seen.total(MAJOR_FAULT).count == counted >= 303  # the tolerance is none
    assert seen.total(MAJOR_FAULT).busy_ns < seen.duration_ns and not seen.drops


def test_faults_of_threads_and_in_system_calls_count_too(watch, disk):
    code = """
        import mmap, os, sys, threading
        mapped = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 400 * 4096, prot=mmap.PROT_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        def copy(first):
            os.write(os.memfd_create("copy"), memoryview(mapped)[first * 4096 : (first + 100) * 4096])
        for first in (0, 100, 200, 300):
            threading.Thread(target=copy, args=[first]).start()
    """
    seen, counted = ended(watch, python(code, disk.path))
    assert seen.total(MAJOR_FAULT).count == counted > 0


def test_a_running_process_is_counted_from_when_it_is_watched(tmp_path, disk):
    code = """
        import mmap, os, sys
        mapped = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 200 * 4096, prot=mmap.PROT_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        for pages in (range(100), range(100, 123)):
            [mapped[page * 4096] for page in pages]
            print(open("/proc/self/stat").read().split()[11], flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with running(python(code, disk.path), **pipes) as process:
        before = int(process.stdout.readline())
        with lens.agent(tmp_path, "--probes", "memory", "--pid", process.pid) as recording:
            after = int(process.communicate(b"\n\n")[0])
    assert recording.total("lens.memory.major_faults") == after - before >= 23


def test_minor_faults_and_direct_reads_are_no_stall(watch, disk):
    code = """
        import mmap, os, sys
        file, buffer = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
        mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 4096, prot=mmap.PROT_READ)[0]
        for _ in range(2000):
            os.preadv(file, [buffer], 1 << 20)
            mmap.mmap(-1, 4096)[0] = 1
    """
    seen, counted = ended(watch, python(code, disk.path))
    assert seen.total(MAJOR_FAULT).count == counted < 1000
    assert (
        sum(span.attributes["lens.count"] for span in seen.spans("memory stall", {CAUSE: "major_fault"}))
        <= counted
    )


def test_a_file_read_again_is_told_from_one_written_anew(watch):
    code = """
        import os, sys, tempfile
        with tempfile.TemporaryFile(dir="/var/tmp", buffering=0) as file:
            for turn in range(3):
                if turn == 0 or sys.argv[1] == "rewrite":
                    file.truncate(0)
                    os.pwrite(file.fileno(), bytes(8 << 20), 0)
                    os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for at in range(0, 8 << 20, 1 << 20):
                    os.pread(file.fileno(), 4096, at)
    """
    assert watch(python(code, "reread")).total(READ_AGAIN).count == 8
    seen = watch(python(code, "rewrite"))
    assert seen.total(READ_IN).count >= 12 and not seen.of(READ_AGAIN)


#: Maps a file, computes with no system call until the first byte of another is set, and then faults once.
ON_CUE = """
    import mmap, os, sys
    mapped, cue = (mmap.mmap(os.open(path, os.O_RDONLY), 4096, prot=mmap.PROT_READ) for path in sys.argv[1:])
    mapped.madvise(mmap.MADV_RANDOM)
    print(cue[0], flush=True)
    while not cue[0]:
        pass
    mapped[0]
"""


@contextlib.contextmanager
def faulting_on_cue(watch, tmp_path, path, within=lambda command: command):
    with open(tmp_path / "cue", "wb", buffering=0) as cue:
        cue.write(bytes(4096))
        with watch.start(within(python(ON_CUE, path, cue.name)), stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            yield lambda: os.pwrite(cue.fileno(), b"1", 0)


def test_a_fault_that_waits_for_fuse_is_timed(watch, tmp_path):
    with filesystems.fuse() as folder:
        (folder / "data").write_bytes(bytes(4096))
        with faulting_on_cue(watch, tmp_path, folder / "data") as cue, filesystems.stopped(folder):
            cue()
            time.sleep(1)
    assert watch.read().total(MAJOR_FAULT).longest_ns > 0.5e9


def test_time_in_a_frozen_cgroup_is_not_the_next_faults(watch, tmp_path, disk):
    with (
        cgroups.scratch("") as folder,
        faulting_on_cue(watch, tmp_path, disk.path, lambda command: cgroups.inside(folder, command)) as cue,
    ):
        time.sleep(0.2)
        (folder / "cgroup.freeze").write_text("1")
        time.sleep(2)
        cue()
        (folder / "cgroup.freeze").write_text("0")
    assert 0 < watch.read().total(MAJOR_FAULT).longest_ns < 1.5e9


def test_a_run_reports_its_faults(tmp_path, disk):
    recording = lens.run(tmp_path, memory.faults(disk.path, 2000), "--probes", "memory")
    assert recording.total("lens.memory.major_faults") >= 2000
    assert "Memory stalls" in recording.result.stderr


@pytest.mark.guest("5.10")
def test_faults_on_a_slow_disk_are_timed_and_are_a_stall_until_cached(watch):
    with disks.null_blk("irqmode=2", "completion_nsec=20000000") as disk, open(disk.path, "rb"):
        watch(memory.faults(disk.path, 1))  # the interpreter's own pages
        with running(memory.faults(disk.path, 23, FOREVER), watch.start) as process:
            seen = judged(watch, lost(MAJOR_FAULT, 1))
        totals, verdict = seen.total(MAJOR_FAULT), seen.alarms["fault_stall"]
        assert 0.8 * totals.count * 20e6 <= totals.busy_ns <= seen.duration_ns
        assert verdict.culprit == (verdict.owner.label,) and verdict.owner.pid == process.pid
        assert verdict.examples and not verdict.caused_by and "mem_stall" not in seen.alarms

        watch(memory.faults(disk.path, 23))
        with running(memory.faults(disk.path, 23, FOREVER, "warm"), watch.start):
            assert not judged(watch, lambda seen: seen.duration_ns >= 2e9).alarms


#: Streams a disk through the page cache, while another thread faults on it.
THRASH = """
    import mmap, os, sys, threading
    fast, slow, size = (os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[2], os.O_RDONLY), 64 << 20)
    mapped = mmap.mmap(slow, size, prot=mmap.PROT_READ)
    mapped.madvise(mmap.MADV_RANDOM)
    if sys.argv[3] == "True" and not os.fork():
        mapped[:: mmap.PAGESIZE]
    while True:
        for at in range(0, size, 1 << 20):
            os.pread(fast, 1 << 20, at)
"""


@pytest.mark.guest("6.1")
def test_reclaim_at_a_limit_explains_the_faults_and_the_slow_disk(watch, disk):
    with disks.null_blk("irqmode=2", "completion_nsec=120000000") as slow:
        with memory.limited(24 * MIB) as folder:
            command = cgroups.inside(folder, python(THRASH, disk.path, slow.path, True))
            with running(command, watch.start, start_new_session=True):
                watch.until(lambda seen: seen.of(RECLAIM))
                seen = judged(watch, lost(MAJOR_FAULT, 3))
        stall = seen.alarms["mem_stall"]
        assert stall.case == "cgroup_reclaim" and folder.name in stall.next_step and stall.examples
        assert seen.alarms["fault_stall"].caused_by == seen.alarms["disk_slow"].caused_by == "mem_stall"
        assert next(verdict.kind for verdict in seen.verdicts if verdict.level != "ok") == "mem_stall"

        with memory.limited(512 * MIB) as folder:
            command = cgroups.inside(folder, python(THRASH, disk.path, slow.path, False))
            with running(command, watch.start):
                seen = judged(watch, lambda seen: seen.duration_ns >= 3e9)
        assert not seen.of(RECLAIM) and "mem_stall" not in seen.alarms


@pytest.mark.guest("5.10", "6.12")
def test_reclaim_at_a_limit_is_seen_and_a_second_reading_is_told_from_the_first(watch, disk):
    command = python("import sys; f = open(sys.argv[1], 'rb')\nwhile f.read(1 << 20): pass", disk.path)
    with open(disk.path, "rb"), memory.limited(24 * MIB) as folder, memory.limited(24 * MIB) as other:
        first, second, elsewhere = (watch(cgroups.inside(one, command)) for one in (folder, folder, other))
    assert first.total(RECLAIM, {CAUSE: "cgroup_reclaim"}).count == first.total(RECLAIM).count > 0
    assert second.total(READ_AGAIN).count > 3 * second.total(READ_IN).count
    for once in (first, elsewhere):
        assert 10 * once.total(READ_AGAIN).count < once.total(READ_IN).count
