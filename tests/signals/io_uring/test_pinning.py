"""`io_page_pinning` from the real fio, on disks that are faster and slower than its one thread."""

import json
import subprocess
from pathlib import Path

import pytest
from lab import disks

from otel_lens.model import Owner, Workload
from otel_lens.semconv.io_uring import COMPLETION, IO_PAGE_PINNING
from otel_lens.signals.io_uring.facts import Submitter
from otel_lens.verdicts.judge import Judge

PROBES = "io_uring,block"
SETTINGS = {"spans.level": "verdicts"}
pytestmark = pytest.mark.guest("6.12")

#: It ends each request at once.
FAST = ("irqmode=0", "max_sectors=2048")
#: It takes 2 requests at a time, for 500 ms each: slow beside even an emulated CPU on a busy host.
SLOW = ("irqmode=2", "completion_nsec=500000000", "hw_queue_depth=2", "max_sectors=2048")
#: The most that it takes whole wherever they lie. The kernel hands a request that must be split to io-wq.
PAGES = 128


@pytest.fixture(autouse=True)
def _no_transparent_huge_pages():
    """Debian's default would put most of fio's buffers in them."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    before = setting.read_text().partition("[")[2].partition("]")[0]
    setting.write_text("never")
    yield
    setting.write_text(before)


def pinning_verdicts(watch, disk_parameters, *options):
    with disks.null_blk(*disk_parameters) as disk:
        job = ["--name=job", f"--filename={disk.path}", "--ioengine=io_uring", "--direct=1", "--rw=randread"]
        job += [f"--bs={PAGES * 4}k", "--iodepth=4", "--time_based", "--runtime=3", "--norandommap", *options]
        fio = watch.start(["fio", "--output-format=json", *job], stdout=subprocess.PIPE)
        report = json.loads(fio.communicate()[0])["jobs"][0]
        assert fio.returncode == 0
        seen = watch.read()
    assert seen.total(COMPLETION).size == report["read"]["io_bytes"] > 0

    # Under emulation, fio takes longer to start than it runs.
    (submitter,) = (fact for fact in seen.facts if isinstance(fact, Submitter))
    seen.duration_ns = max(submitter.elapsed_ns, 1)
    judge = Judge(watch.settings, Owner(Workload("agent", "otel-lens", {})), whole_life=True)
    verdicts = judge.observe(seen) + judge.finish()
    return [verdict for verdict in verdicts if verdict.kind == IO_PAGE_PINNING], report


def test_fio_that_is_cpu_bound_gets_the_verdict(watch):
    (verdict,), report = pinning_verdicts(watch, FAST)
    assert (verdict.owner.executable, verdict.evidence["pages_per_request"]) == ("fio", PAGES)
    # fio's time also takes in its first and last requests.
    assert verdict.evidence["pages_per_second"] == pytest.approx(report["read"]["iops"] * PAGES, rel=0.25)


def test_registered_buffers_do_not(watch):
    assert not pinning_verdicts(watch, FAST, "--fixedbufs")[0]


def test_huge_pages_do_not(watch):
    reserved = Path("/proc/sys/vm/nr_hugepages")
    reserved.write_text("16")
    try:
        assert not pinning_verdicts(watch, FAST, "--iomem=mmaphuge", "--hugepage-size=2M")[0]
    finally:
        reserved.write_text("0")


@pytest.mark.parametrize("options", [(), ("--sqthread_poll",)], ids=["sleeping", "spinning"])
def test_nor_does_fio_when_the_disk_is_the_limit(watch, options):
    assert not pinning_verdicts(watch, SLOW, *options)[0]
