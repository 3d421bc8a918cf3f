"""Block devices of a test's own."""

import contextlib
import os
import subprocess
from pathlib import Path

from lab import withheld

from otel_lens.demo.disk import scratch_disk


class Disk:
    def __init__(self, name):
        self.name, self.path, self.sysfs = name, f"/dev/{name}", Path("/sys/block", name)
        self.where = {"system.device": name}

    def stat(self):
        fields = [int(field) for field in (self.sysfs / "stat").read_text().split()]
        return {"reads": fields[0], "read": fields[2] * 512, "writes": fields[4], "written": fields[6] * 512}

    @contextlib.contextmanager
    def tuned(self, setting, value):
        """A loop device keeps its queue's settings for its next user."""
        file = self.sysfs / "queue" / setting
        before = file.read_text().rpartition("[")[2].partition("]")[0]
        file.write_text(str(value))
        try:
            yield
        finally:
            file.write_text(before)


@contextlib.contextmanager
def loop(size=64 << 20):
    with scratch_disk(size) as (device, memory):
        disk = Disk(os.path.basename(os.readlink(f"/proc/self/fd/{device}")))
        disk.memory = memory
        with withheld.requests(disk):
            yield disk


@contextlib.contextmanager
def null_blk(*parameters):
    """Guests only."""
    assert "LENS_TEST_GUEST" in os.environ
    subprocess.run(["modprobe", "null_blk", "nr_devices=1", *parameters], check=True)
    try:
        yield Disk("nullb0")
    finally:
        subprocess.run(["rmmod", "null_blk"], check=True)
