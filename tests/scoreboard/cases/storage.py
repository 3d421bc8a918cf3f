"""Faults of disks and files."""

import fcntl

from lab import disks
from scoreboard.catalogue import MACHINE, ONE_CPU, Step, Truth, fault
from scoreboard.measuring import rate_of, schedstat, until

from otel_lens.workload import memfd

_FASTER = "reads a second"


@fault("disk_slow", mild=20, severe=200, least=10, step=Step("move this data to a faster disk", _FASTER))
def slow_disk(stage, ms, advice):
    disk = stage.disk() if advice else stage.slow_disk(ms / 1000)
    app = stage.work("read", disk.path, rate=100)
    return Truth(disk.name, app.log.median_ms, app.log.rate)


@fault("disk_error", mild=0.2, severe=10, hold=0)
def failing_disk(stage, a_second, _):
    disk = stage.disk()
    fcntl.fcntl(disk.memory, memfd.ADD_SEALS, memfd.SEAL_WRITE)
    return Truth(disk.name, stage.work("write", disk.path, rate=a_second).log.failures)


@fault("fsync_slow", mild=200, severe=2000, least=100, step=Step("faster storage", "ms, median fsync"))
def slow_fsync(stage, ms, advice):
    folder = stage.folder if advice else stage.slow_folder(ms / 1000)
    app = stage.work("sync", folder, rate=50, threads=20)
    return Truth(f"{folder}/.*", app.log.median_ms, app.log.median_ms)


@fault(
    "file_fail", mild=1, severe=10, least=5, hold=0, step=Step("mount it for writing", "% of opens succeed")
)
def read_only_mount(stage, a_second, advice):
    (folder := stage.folder / "output").mkdir()
    stage.run("mount", "-t", "tmpfs", "-o", "rw" if advice else "ro", "none", folder)
    stage.callback(stage.run, "umount", "--lazy", folder)
    app = stage.work("create", folder / "result", rate=a_second)
    return Truth(f"{folder}/result", app.log.failures, app.log.success_percent)


@fault(
    "small_io",
    mild=0.5,
    severe=1,
    least=0.25,
    needs=ONE_CPU,
    step=Step("64 KiB or more", "64 KiB saves a second"),
)
def tiny_writes(stage, share, advice):
    """For that share of its time it saves 64 bytes at a time, to a FUSE mount."""
    folder = stage.slow_folder(0)
    app = stage.work("save", folder / "data", 64 << 10 if advice else 64, share)
    return Truth("app", lambda: app.log.busy() * share, app.log.rate)


@fault(
    "io_page_pinning",
    mild="128k",
    severe="512k",
    least=0.85,
    needs=MACHINE,
    guest=True,
    step=Step("--fixedbufs", "reads a second"),
)
def plain_buffers(stage, size, advice):
    """fio on a disk that ends each request at once. It is caused if fio is CPU-bound."""
    disk = stage.enter_context(disks.null_blk("irqmode=0", "max_sectors=2048"))
    job = [f"--filename={disk.path}", "--ioengine=io_uring", "--direct=1", "--rw=randread", f"--bs={size}"]
    job += ["--iodepth=4", "--norandommap", "--thread", *(["--fixedbufs"] if advice else [])]
    fio = stage.start(["fio", "--name=job", "--time_based", "--runtime=1h", *job], "app")
    until(lambda: disk.stat()["reads"] > 100)
    return Truth("app", rate_of(lambda: schedstat(fio.pid).ready), rate_of(lambda: disk.stat()["reads"]))
