"""The `irq` probe is loaded in guests alone."""

import os
from pathlib import Path

import pytest
from lab.watching import python
from verdicts.batches import Watch

from otel_lens.semconv.irq import CPU, HANDLER, KIND, VECTOR

PROBES = "irq"
pytestmark = pytest.mark.guest("6.1")

#: The softirq that receives each broadcast copies it to every socket.
BROADCASTS = """
    import os, socket, sys, time
    os.sched_setaffinity(0, {1})
    sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(300)]
    for one in sockets:
        one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        one.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        one.bind(("", 7000))
    print(flush=True)
    sys.stdin.readline()
    end = time.monotonic() + 2
    while time.monotonic() < end:
        sum(range(1000)) if sys.argv[1] == "computing" else one.sendto(b"x", ("127.255.255.255", 7000))
"""


def counts(file):
    """By the first word of each line, the count on each of the two CPUs."""
    rows = (line.split() for line in Path("/proc", file).read_text().splitlines()[1:])
    return {row[0].rstrip(":"): [int(count) for count in row[1:3]] for row in rows}


def judged(watch, load):
    with watch.start(python(BROADCASTS, load), stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        before = counts("softirqs")
        watch.read()
        process.communicate(b"\n")

    def meets_the_kernels_count(seen):
        received = counts("softirqs")["NET_RX"][1] - before["NET_RX"][1]
        return seen.total(HANDLER, {CPU: 1, VECTOR: "NET_RX"}).count == received

    # ksoftirqd may still be receiving a backlog after the sender has ended.
    seen, judge = watch.until(meets_the_kernels_count), Watch(whole_life=True)
    return judge.tick(*seen.tallies, ns=seen.duration_ns) + judge.finish()


@pytest.mark.guest
def test_a_flood_of_packets_names_its_vector_and_cpu(watch, netns):
    (verdict,) = judged(watch, "flooding")
    assert (verdict.kind, verdict.culprit[0], verdict.evidence["cpu"]) == ("irq_busy", "NET_RX", 1)


def test_a_cpu_that_is_busy_computing_is_healthy(watch, netns):
    assert judged(watch, "computing") == []


def test_a_devices_interrupts_meet_the_kernels_own_count(watch):
    """The guest's files come through a virtio device, which is asked about each name that is new to it."""
    first = counts("interrupts")
    watch.read()
    second = counts("interrupts")
    for number in range(101):
        assert not os.path.exists(f"/usr/absent-{number}")
    third = counts("interrupts")
    seen, fourth = watch.read(), counts("interrupts")

    line = max(filter(str.isdigit, third), key=lambda line: sum(third[line]) - sum(second[line]))
    own = [t for t in seen.of(HANDLER, {KIND: "hard"}) if t.attributes[VECTOR].startswith(f"{line} virtio")]
    least, most = sum(third[line]) - sum(second[line]), sum(fourth[line]) - sum(first[line])
    assert 50 < least <= sum(tally.totals.count for tally in own) <= most
    assert 0 < sum(tally.totals.busy_ns for tally in own) < seen.duration_ns
