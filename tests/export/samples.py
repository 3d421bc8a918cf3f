"""Records for the tests of export and report."""

from bisect import bisect_left

from otel_lens.model import Batch, Drop, Interval, Owner, Reading, SpanRef, Tally, Totals, Verdict, Workload
from otel_lens.semconv import block, common, tcp
from otel_lens.semconv.common import IO_DIRECTION

SECOND = 10**9
NOW = 1_800_000_000 * SECOND
PARENT = SpanRef(bytes(range(16)), bytes(range(8)))
READ = {block.DEVICE: "nvme0n1", IO_DIRECTION: "read", block.OPERATION: "read"}
REFUSED = {tcp.PEER_ADDRESS: "10.2.0.7", tcp.PEER_PORT: 6379, common.ERROR_TYPE: "ECONNREFUSED"}


def workload(name):
    return Workload(
        f"id-{name}", name, {"service.name": name, "service.instance.id": f"id-{name}", "host.name": "node"}
    )


AGENT = workload("otel-lens")
OWNER = Owner(workload("checkout"), 4242, "python3")


def tally(event=block.REQUEST, attributes=READ, count=23, each_ns=3_000_000, owner=OWNER):
    totals = Totals(count, count * 4096, count * each_ns, count * 1000, each_ns)
    totals.buckets[bisect_left(common.BOUNDS_NS, each_ns)] = count
    return Tally(event, owner, attributes, totals)


def interval(name="block read", attributes=READ, owner=OWNER, **fields):
    return Interval(name, owner, NOW - 5_000_000, NOW, attributes, **fields)


def verdict(kind="net_connect_fail", level="caution", **fields):
    usual = {
        "owner": OWNER,
        "time_ns": NOW,
        "summary": "7 connections to 10.2.0.7:6379 failed within 10 s: nothing listens there (ECONNREFUSED).",
        "next_step": "Check that the service is running and on that port: ss -ltn 'sport = :6379'.",
        "case": "refused",
        "culprit": ("10.2.0.7:6379",),
        "evidence": {"failures": 7, "window": 10.0, "error": "ECONNREFUSED"},
    }
    return Verdict(kind, level, **usual | fields)


def wait_verdict(peer, seconds, trace, at=0, duration=None):
    """The verdict on a span that begins `at` seconds from now, and waits for `peer`."""
    duration = duration or seconds
    return verdict(
        "time_budget",
        "ok",
        summary=f"Waiting for {peer}.",
        case="network",
        culprit=(peer,),
        evidence={"cause": "network", "time": seconds, "duration": duration},
        time_ns=NOW + round((at + duration / 2) * SECOND),
        parent=SpanRef(trace.to_bytes(16, "big"), bytes(8)),
    )


def batch(tick=0, **fields):
    return Batch(NOW + tick * SECOND, SECOND, **fields)


def busy_batch(tick=0):
    """Something of every kind."""
    return batch(
        tick,
        tallies=[tally(), tally(tcp.CONNECT, REFUSED, 7, 40_000), tally(tcp.RETRANSMIT, REFUSED, 3, 0)],
        intervals=[
            interval(parent=PARENT, event=block.REQUEST, longest_ns=3_000_000),
            interval("tcp connect", REFUSED, event=tcp.CONNECT, longest_ns=40_000),
        ],
        readings=[Reading(common.INCIDENTS_OPEN, OWNER.workload, {common.VERDICT_KIND: "disk_slow"}, 1)],
        drops=[Drop("block", "ring_full", 2)],
    )
