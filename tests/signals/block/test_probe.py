import contextlib
import fcntl
import os
import subprocess

import pytest
from lab import cgroups, disks
from lab.watching import python

from otel_lens.semconv.block import REQUEST

PROBES = "block"
SETTINGS = {"block.slow": "1h"}
pytestmark = [pytest.mark.portable, pytest.mark.bcc]


@pytest.fixture
def disk():
    with disks.loop() as disk:
        yield disk


def dd_write(disk, size, count, *more):
    return ["dd", "if=/dev/zero", f"of={disk.path}", f"bs={size}", f"count={count}", "oflag=direct", *more]


def dd_read(disk, size, count):
    return ["dd", f"if={disk.path}", "of=/dev/null", f"bs={size}", f"count={count}", "iflag=direct"]


def doing(disk, operation):
    return {**disk.where, "lens.block.operation": operation}


@pytest.mark.parametrize(("operation", "dd"), [("read", dd_read), ("write", dd_write)])
def test_known_requests_come_out_exactly(watch, disk, operation, dd):
    seen = watch(dd(disk, 8192, 23))
    where = {**doing(disk, operation), "disk.io.direction": operation, "error.type": None}
    totals = seen.total(REQUEST, where)
    assert (totals.count, totals.size, sum(totals.buckets)) == (23, 23 * 8192, 23)
    assert 0 < totals.longest_ns < totals.busy_ns < seen.duration_ns
    assert totals.queue_ns > 0
    assert {(t.owner.pid, t.owner.executable) for t in seen.of(REQUEST, where)} == {(seen.process.pid, "dd")}

    spans = seen.spans(f"block {operation}", where)
    assert sum(span.attributes["lens.count"] for span in spans) == 23
    assert sum(span.attributes["lens.io.size"] for span in spans) == 23 * 8192
    assert len(spans) < 23
    assert all(seen.end_ns - seen.duration_ns < s.start_ns < s.end_ns < seen.end_ns for s in spans)


def test_split_requests_meet_the_kernels_own_statistics(watch, disk):
    with disk.tuned("max_sectors_kb", 32):
        before = disk.stat()
        seen = watch(dd_write(disk, 1 << 20, 7))
        after = disk.stat()
    totals = seen.total(REQUEST, doing(disk, "write"), owner=lambda owner: owner.pid == seen.process.pid)
    assert totals.size == after["written"] - before["written"] == 7 << 20
    assert totals.count == after["writes"] - before["writes"] >= 7 * 32


#: Each line of input is block numbers, written directly in one submission.
WRITE_BLOCKS = """
    import ctypes, mmap, os, struct, sys
    libc, context, block = ctypes.CDLL(None), ctypes.c_ulong(), mmap.mmap(-1, 4096)
    fd = os.open(sys.argv[1], os.O_WRONLY | os.O_DIRECT)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    assert libc.syscall(206, 1024, ctypes.byref(context)) == 0  # io_setup
    for line in sys.stdin:
        writes = [struct.pack("16xHHIQQq16x", 1, 0, fd, address, 4096, int(n) * 4096) for n in line.split()]
        pointers = (ctypes.c_char_p * len(writes))(*writes)
        assert libc.syscall(209, context, len(writes), pointers) == len(writes)  # io_submit
        print(flush=True)
    libc.syscall(207, context)  # io_destroy waits for them
"""


def test_merged_requests_meet_the_kernels_own_statistics(watch, disk):
    with disk.tuned("nomerges", 0):
        before = disk.stat()
        writer = watch.start(python(WRITE_BLOCKS, disk.path), stdin=subprocess.PIPE, text=True)
        writer.communicate(" ".join(map(str, range(257))))
    seen = watch.read()
    after = disk.stat()
    totals = seen.total(REQUEST, doing(disk, "write"))
    assert totals.size == after["written"] - before["written"] == 257 * 4096
    assert totals.count == after["writes"] - before["writes"] < 257


def test_flushes_and_discards(watch, disk):
    flushes = watch(
        python("import os, sys; fd = os.open(sys.argv[1], 2); [os.fsync(fd) for _ in range(5)]", disk.path)
    )
    assert flushes.total(REQUEST, {**doing(disk, "flush"), "disk.io.direction": None}).count == 5
    discards = watch(["blkdiscard", "--force", "--length", "1MiB", disk.path])
    assert discards.total(REQUEST, doing(disk, "discard")).size == 1 << 20
    assert discards.spans("block discard", disk.where)


def test_failures_have_their_errno_and_stand_alone(watch, disk):
    fcntl.fcntl(disk.memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    write = " ".join(dd_write(disk, 4096, 1))
    seen = watch(["sh", "-c", f"for _ in 1 2 3; do ! {write} 2>/dev/null; done"])
    assert seen.total(REQUEST, {**doing(disk, "write"), "error.type": "EIO"}).count == 3
    assert len(seen.spans("block write", {**disk.where, "error.type": "EIO", "lens.count": 1})) == 3


def test_a_neighbour_on_the_same_disk_is_not_counted(watch, disk):
    """It also reuses the watched command's bios as soon as they are freed."""
    forever = ["sh", "-c", f"echo; while :; do {' '.join(dd_write(disk, 4096, 500))}; done 2>/dev/null"]
    with subprocess.Popen(forever, stdout=subprocess.PIPE, start_new_session=True) as neighbour:
        try:
            neighbour.stdout.readline()
            seen = watch(dd_write(disk, 4096, 997, "seek=8192"))
        finally:
            os.killpg(neighbour.pid, 9)
            neighbour.stdout.read()
    totals = seen.total(REQUEST, doing(disk, "write"))
    assert (totals.count, totals.size) == (997, 997 * 4096)


@pytest.mark.guest
def test_dd_is_charged_all_where_a_kworker_dispatches(watch):
    with disks.null_blk("irqmode=2", "completion_nsec=20000000", "hw_queue_depth=2") as disk:
        (disk.sysfs / "queue/scheduler").write_text("mq-deadline")
        (disk.sysfs / "queue/max_sectors_kb").write_text("16")
        seen = watch(dd_write(disk, 128 << 10, 5))
        assert disk.stat()["written"] == 5 * (128 << 10)
    (owner,) = {tally.owner for tally in seen.of(REQUEST, disk.where)}
    totals = seen.total(REQUEST, disk.where)
    assert (owner.pid, owner.executable, totals.size) == (seen.process.pid, "dd", 5 * (128 << 10))
    assert totals.busy_ns >= totals.count * 20_000_000
    assert totals.queue_ns >= 5 * 6 * 20_000_000  # all but two of each eight waited for a turn


@pytest.mark.guest("6.1")
def test_nvme_multipath_is_counted_on_its_namespace(watch, disk):
    """The kernel's own NVMe target serves the disk back to it, over the guest's loopback."""
    script = f"""
        modprobe -a nvmet-tcp nvme-tcp; mount -t configfs none /sys/kernel/config; cd /sys/kernel/config/nvmet
        mkdir subsystems/lens subsystems/lens/namespaces/1 ports/1
        echo 1 >subsystems/lens/attr_allow_any_host
        printf {disk.path} >subsystems/lens/namespaces/1/device_path
        echo 1 >subsystems/lens/namespaces/1/enable
        cd ports/1; echo tcp >addr_trtype; echo ipv4 >addr_adrfam
        echo 127.0.0.1 >addr_traddr; echo 4420 >addr_trsvcid
        ln -s /sys/kernel/config/nvmet/subsystems/lens subsystems/
        echo transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn=lens >/dev/nvme-fabrics
        until [ -b /dev/nvme0n1 -a -d /sys/block/nvme0c0n1 ]; do sleep 0.1; done
    """
    subprocess.run(["sh", "-ec", script], check=True)
    namespace = disks.Disk("nvme0n1")
    totals = watch(dd_write(namespace, 4096, 23)).total(REQUEST, doing(namespace, "write"))
    assert (totals.count, totals.size) == (23, 23 * 4096)


@pytest.mark.guest("5.10", "6.1")  # 6.12 does not merge these writes
def test_each_issuer_keeps_its_bytes_in_a_merged_request(watch):
    with disks.null_blk("irqmode=2", "completion_nsec=900000000", "hw_queue_depth=1") as disk:
        (disk.sysfs / "queue/scheduler").write_text("mq-deadline")
        (disk.sysfs / "queue/nr_requests").write_text("64")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        writers = [watch.start(python(WRITE_BLOCKS, disk.path), **pipes) for _ in range(2)]
        for turn, block in enumerate([1000, 2000, *range(11)]):  # the first two keep the device busy
            writers[turn % 2].stdin.write(b"%d\n" % block)
            writers[turn % 2].stdout.readline()
        for writer in writers:
            writer.communicate()
        assert disk.stat()["writes"] < 13
    seen = watch.read()
    sizes = [seen.total(REQUEST, disk.where, owner=lambda o, w=w: o.pid == w.pid).size for w in writers]
    assert sizes == [7 * 4096, 6 * 4096]


@pytest.mark.guest
def test_writeback_is_labelled_and_charged_to_its_cgroup(watch, disk, tmp_path):
    container = "c" * 64
    with contextlib.ExitStack() as stack:
        subprocess.run(["mkfs.ext4", "-q", "-E", "lazy_itable_init=0", disk.path], check=True)
        subprocess.run(["mount", disk.path, tmp_path], check=True)
        stack.callback(subprocess.run, ["umount", tmp_path], check=True)
        top = stack.enter_context(cgroups.scratch())
        for parent in (top.parent, top):
            (parent / "cgroup.subtree_control").write_text("+io +memory")
        stack.enter_context(watch.host_wide())
        buffered = ["dd", "if=/dev/zero", f"of={tmp_path}/file", "bs=64k", "count=23"]
        watch.start(cgroups.inside(top / f"docker-{container}.scope", buffered)).wait()
        subprocess.run(["sync", "-f", tmp_path], check=True)
        seen = watch.read()
    where = {**doing(disk, "write"), "lens.block.writeback": True}
    (owner,) = {tally.owner for tally in seen.of(REQUEST, where)}
    assert (owner.pid, owner.workload.resource["container.id"]) == (None, container)
    assert seen.total(REQUEST, where).size == 23 * 65536
