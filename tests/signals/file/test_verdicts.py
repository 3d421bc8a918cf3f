"""Each verdict on real events, beside its healthy twin."""

import subprocess
import time

import pytest
from lab import filesystems
from lab.watching import python

from otel_lens.model import Owner, Workload
from otel_lens.verdicts.judge import Judge

PROBES = "file"
SETTINGS = {"spans.level": "off"}


@pytest.fixture
def folder():
    with filesystems.tmpfs() as mounted:
        yield mounted


def judged(watch, seen, kind):
    judge = Judge(watch.settings, Owner(Workload("agent", "otel-lens", {})), True)
    return [verdict for verdict in judge.observe(seen) + judge.finish() if verdict.kind == kind]


SYNCS = """
    import os, sys
    fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
    for line in sys.stdin:
        for _ in range(int(line)):
            os.fsync(fd)
        print(flush=True)
"""


def test_a_stalling_filesystem_makes_fsync_slow(watch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with filesystems.fuse() as folder, watch.start(python(SYNCS, folder / "journal"), **pipes) as app:
        app.stdin.write(b"100\n")
        app.stdout.readline()
        for _ in range(5):
            with filesystems.stopped(folder):
                app.stdin.write(b"1\n")
                time.sleep(0.5)  # the fault itself
            app.stdout.readline()
    (verdict,) = judged(watch, watch.read(), "fsync_slow")
    assert verdict.culprit == (f"{folder}/journal",)
    assert verdict.evidence["mount"] == str(folder)


def test_quick_fsyncs_are_healthy(watch, folder):
    with watch.start(python(SYNCS, folder / "journal"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        app.communicate(b"1000\n")
    assert not judged(watch, watch.read(), "fsync_slow")


OPENS = """
    import ctypes, os, sys
    os.seteuid(65534)
    for n in range(7):
        assert ctypes.CDLL(None).open(sys.argv[1].format(n).encode(), 0) == -1
"""


@pytest.mark.parametrize(("name", "culprit"), [("key", "key"), ("locked/{}", "locked/*")])
def test_refused_opens_name_the_file_or_its_folder(watch, folder, name, culprit):
    (folder / "key").touch(0o600)
    (folder / "locked").mkdir(0o700)
    (verdict,) = judged(watch, watch(python(OPENS, folder / name)), "file_fail")
    assert (verdict.level, verdict.case, verdict.culprit) == ("caution", "denied", (f"{folder}/{culprit}",))
    assert (verdict.evidence["failures"], verdict.evidence["error"]) == (7, "EACCES")


def test_a_search_for_absent_files_is_healthy(watch, folder):
    assert not judged(watch, watch(python(OPENS, folder / "absent{}")), "file_fail")


def test_opens_that_ask_a_question_are_healthy(watch):
    code = """
        import ctypes, os, sys
        os.chdir(sys.argv[1])
        open("file", "w").close()
        os.symlink("file", "link")
        asks = {b"file": os.O_PATH | os.O_DIRECTORY, b"link": os.O_NOFOLLOW, b".": os.O_TMPFILE | os.O_RDWR}
        for name, flags in [*asks.items()] * 7:
            assert ctypes.CDLL(None).open(name, flags, 0o600) == -1
    """
    with filesystems.fuse() as folder:
        assert not judged(watch, watch(python(code, folder)), "file_fail")


LOOP = """
    import os, sys, time
    path, kind, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
    fd, data = os.open(path, os.O_RDWR | os.O_CREAT), bytes(size)
    os.write(fd, data)
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        if kind == "write":
            os.pwrite(fd, data, 0)
        else:
            opened = os.open(path, os.O_RDONLY)
            os.read(opened, size)
            os.close(opened)
"""


@pytest.mark.parametrize(
    ("kind", "size", "cases"),
    [("write", 10, ["write"]), ("open", 5000, ["open"]), ("write", 1 << 20, []), ("open", 1 << 20, [])],
)
def test_tiny_calls_are_small_io_and_large_ones_are_healthy(watch, kind, size, cases):
    watch.settings = {**watch.settings, "verdicts.small_io.caution": 0.05}  # for a busy machine
    with filesystems.fuse() as folder:
        verdicts = judged(watch, watch(python(LOOP, folder / "data", kind, size)), "small_io")
    assert [verdict.case for verdict in verdicts] == cases
    assert all(verdict.evidence["mount"] == str(folder) for verdict in verdicts)
