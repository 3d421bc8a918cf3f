import io
import mmap
import os
import random
import shutil
import subprocess
import sys

import pytest
from lab import publishers

from otel_lens.workload import mappings
from otel_lens.workload.failure import ReadError

BUILD = "tlsdesc_dynamic"
NO_MAP_FILES = "-sys_admin,-checkpoint_restore"
OPEN = """
import sys
from otel_lens.workload import failure, mappings, memory
pid = int(sys.argv[1])
try:
    mapping = next(mapping for mapping in mappings.read(pid) if mapping.name == sys.argv[2])
    memory.read(pid, mapping.start, 4)
    sys.stdout.buffer.write(mappings.open_file(pid, mapping).read())
except failure.ReadError as error:
    sys.stdout.write(error.reason)
"""


def opened(pid, name, *, without=None):
    """The file's bytes, or the reason, for an agent that lacks those capabilities."""
    limited = ["setpriv", "--bounding-set", without] if without else []
    command = [*limited, sys.executable, "-c", OPEN, str(pid), name]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


@pytest.fixture
def loaded(tmp_path):
    path = shutil.copy(publishers.library(BUILD), tmp_path / "libmine.so")
    with publishers.running([publishers.command(BUILD)[0], f"load {path}"]) as publisher:
        publisher.answer()
        yield publisher, path


def test_any_bytes_in_a_name_survive(tmp_path):
    chance = random.Random(7)
    names = [b"line\nbreak", b"\xff\xfe \x1b[2J", b"trailing  ", b"carriage\rreturn"]
    names += [b"x" + chance.randbytes(30).translate(None, b"/\0") for _ in range(50)]
    for name in names:
        path = os.path.join(bytes(tmp_path), name)
        with open(path, "w+b", buffering=0) as file:
            file.write(name)
            with mmap.mmap(file.fileno(), 0):
                [mapping] = [mapping for mapping in mappings.read(os.getpid()) if mapping.path == path]
                assert (mapping.inode, mapping.deleted) == (os.stat(path).st_ino, False)
                assert mapping.name.isprintable()
                with mappings.open_file(os.getpid(), mapping) as found:
                    assert found.read() == name


@pytest.mark.parametrize(
    ("line", "count"),
    [(b"1000-2000 r-xp 0 08:01 7 /a\n", 65_537), (b"1000-2000 r-xp 0 08:01 7 /" + b"a" * 4000 + b"\n", 8400)],
    ids=["many", "long"],
)
def test_too_many_mappings_are_refused(line, count):
    with pytest.raises(ReadError) as failure:
        mappings.parse(io.BytesIO(line * count))
    assert failure.value.reason == "maps_oversized"


@pytest.mark.system
@pytest.mark.parametrize("replace", [lambda path: None, lambda path: path.write_bytes(b"new"), os.mkfifo])
def test_a_replaced_file_is_never_taken_for_the_mapped_one(loaded, replace):
    publisher, path = loaded
    path.unlink()
    replace(path)
    assert all(mapping.deleted for mapping in mappings.read(publisher.pid) if mapping.path == bytes(path))
    assert opened(publisher.pid, path.name) == publishers.library(BUILD).read_bytes()
    assert opened(publisher.pid, path.name, without=NO_MAP_FILES) == b"file_unreadable"


@pytest.mark.system
def test_mappings_can_be_chosen_by_part_of_their_path(loaded):
    publisher, path = loaded
    assert {mapping.path for mapping in mappings.read(publisher.pid, b"libmine")} == {bytes(path)}
    assert mappings.read(publisher.pid, b"r-xp") == []


@pytest.mark.system
def test_a_file_mapped_before_a_chroot(loaded, tmp_path):
    publisher, path = loaded
    (tmp_path / "empty").mkdir()
    publisher.ask(f"chroot {tmp_path}/empty")
    assert opened(publisher.pid, path.name, without=NO_MAP_FILES) == path.read_bytes()


@pytest.mark.system
@pytest.mark.parametrize("without", [None, NO_MAP_FILES])
@pytest.mark.parametrize("chroot", [False, True])
def test_a_file_in_another_mount_namespace(tmp_path, chroot, without):
    library = publishers.library(BUILD)
    (tmp_path / "libinside.so").write_bytes(b"the host's file of that name")
    script = 'mount -t tmpfs none "$1" && cp "$2" "$1/libinside.so" && exec "$3" "load $1/libinside.so"'
    arguments = [tmp_path, library, publishers.command(BUILD)[0]]
    with publishers.running(["unshare", "--mount", "sh", "-c", script, "sh", *arguments]) as publisher:
        publisher.answer()
        if chroot:
            publisher.ask(f"chroot {tmp_path}")
        assert opened(publisher.pid, "libinside.so", without=without) == library.read_bytes()


def test_a_mapped_device_is_not_opened():
    with open("/dev/zero", "rb") as zero, mmap.mmap(zero.fileno(), 4096, mmap.MAP_PRIVATE):
        device = os.fstat(zero.fileno()).st_ino
        [mapping] = [
            found for found in mappings.read(os.getpid()) if (found.name, found.inode) == ("zero", device)
        ]
        with pytest.raises(ReadError) as failure:
            mappings.open_file(os.getpid(), mapping)
    assert failure.value.reason == "file_unreadable"


@pytest.mark.system
def test_an_agent_without_privileges_is_told_so(loaded):
    publisher, path = loaded
    assert opened(publisher.pid, path.name, without="-all") == b"not_permitted"
