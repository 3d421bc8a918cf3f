import contextlib
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from lab import cgroups, lens
from lab.watching import Watcher, python

from otel_lens.semconv.tcp import DROP, LISTEN_OVERFLOW, LOCAL_ADDRESS, LOCAL_PORT, REASON
from otel_lens.sensor.scope import Targets

PROBES = "tcp"
pytestmark = pytest.mark.usefixtures("netns")

#: It listens, and then never accepts.
STUCK = """
    import socket, sys
    family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    server = socket.create_server((sys.argv[1], 7000), family=family, backlog=int(sys.argv[2]))
    print(flush=True)
    sys.stdin.read()
"""


def counter(file, group, name):
    lines = Path("/proc/thread-self/net", file).read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith(f"{group}:"))
    return int(values[names.index(name)])


def overflows():
    return counter("netstat", "TcpExt", "ListenOverflows")


@contextlib.contextmanager
def serving(start, command):
    with start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline()
        yield server


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def filled(host):
    """A queue with a backlog of 8 holds 9."""
    with contextlib.ExitStack() as clients:
        for _ in range(9):
            clients.enter_context(socket.create_connection((host, 7000)))
        table = Path("/proc/thread-self/net", "tcp6" if ":" in host else "tcp")
        wait_for(lambda: re.search(r" 0A \w+:00000009 ", table.read_text()))
        yield


def knock(host, times):
    """Each client gives up at once, so no SYN is sent again later."""
    before = overflows()
    for _ in range(times):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as client:
            client.setblocking(False)
            client.connect_ex((host, 7000))
    wait_for(lambda: overflows() >= before + times)


@pytest.mark.parametrize(
    ("bound", "host"),
    [pytest.param("0.0.0.0", "127.0.0.1", marks=[pytest.mark.portable, pytest.mark.bcc]), ("::1", "::1")],
)
def test_a_stuck_listener_is_named_and_meets_the_kernels_counter(watch, bound, host):
    with serving(watch.start, python(STUCK, bound, 8)) as server, filled(host):
        knock(host, 23)
        seen = watch.until(lambda seen: seen.total(DROP).count >= 23)
        knock(host, 7)  # these are counted as it closes
    seen.add(watch.read())
    listener = {REASON: LISTEN_OVERFLOW, LOCAL_ADDRESS: bound, LOCAL_PORT: 7000}
    assert seen.total(DROP, listener).count == seen.total(DROP).count == overflows() >= 30
    assert {tally.owner.pid for tally in seen.of(DROP)} == {server.pid}
    assert list(watch.sensor.shared.kernel.maps["crowded"].items()) == []


def test_a_queue_that_fills_to_the_brim_drops_nothing(watch):
    with serving(watch.start, python(STUCK, "127.0.0.1", 8)), filled("127.0.0.1"):
        seen = watch.read()
    assert seen.add(watch.read()).of(DROP) == []


def test_an_unwatched_listener_is_not_counted(watch):
    watch.read()
    with socket.create_server(("127.0.0.1", 7000), backlog=8), filled("127.0.0.1"):
        knock("127.0.0.1", 13)
        assert watch.read().of(DROP) == []


@pytest.mark.portable("5.10")
def test_sockets_older_than_the_agent_belong_to_their_cgroup():
    program = """
        import socket, sys
        server = socket.create_server(("127.0.0.1", 7000), backlog=8)
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        datagrams.bind(("127.0.0.1", 7001))
        print(flush=True)
        sys.stdin.read()
    """
    with (
        cgroups.scratch() as folder,
        serving(subprocess.Popen, cgroups.inside(folder, python(program))),
        contextlib.closing(Watcher({"probes": "tcp"}, Targets(cgroups=(folder,)))) as watch,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
        filled("127.0.0.1"),
    ):
        knock("127.0.0.1", 23)
        for _ in range(41):
            sender.sendto(bytes(1000), ("127.0.0.1", 7001))
        wait_for(lambda: counter("snmp", "Udp", "RcvbufErrors") > 30)
        seen = watch.until(
            lambda seen: seen.total(DROP).count == overflows() + counter("snmp", "Udp", "RcvbufErrors")
        )
    assert seen.total(DROP, {REASON: LISTEN_OVERFLOW, LOCAL_PORT: 7000}).count == overflows() >= 23
    full = seen.total(DROP, {REASON: "SOCKET_RCVBUFF", LOCAL_PORT: 7001}).count
    assert full == counter("snmp", "Udp", "RcvbufErrors") > 30
    assert all(t.owner.workload.resource["process.linux.cgroup"].endswith(folder.name) for t in seen.of(DROP))


@pytest.mark.portable
def test_a_harmful_reason_is_read_by_name_or_said_to_be_unseen(watch):
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "pfifo", "limit", "0"], check=True)
    program = """
        import socket
        for _ in range(23):
            with socket.socket() as client:
                client.setblocking(False)
                client.connect_ex(("127.0.0.1", 7000))
    """
    seen = watch(python(program))
    unseen = [spot for spot in watch.probe("tcp").blind_spots if "drop reasons" in spot.cause]
    if os.environ.get("LENS_TEST_GUEST") == "5.10":
        assert unseen and seen.of(DROP) == []
    else:
        queue = subprocess.check_output(["tc", "-s", "qdisc", "show", "dev", "lo"], text=True)
        packets = seen.total(DROP, {REASON: "QDISC_DROP"}).count
        assert packets >= 23 and f"dropped {packets}," in queue and not unseen
        assert {tally.owner.pid for tally in seen.of(DROP)} == {seen.process.pid}


def test_harmless_drops_are_left_out(watch):
    """The kernel drops each refused SYN as NO_SOCKET, and unread data as its socket closes."""
    program = """
        import socket
        server = socket.create_server(("127.0.0.1", 7000))
        for _ in range(23):
            socket.socket().connect_ex(("127.0.0.1", 7001))
            with socket.create_connection(("127.0.0.1", 7000)) as client, server.accept()[0]:
                client.send(b"unread")
    """
    assert watch(python(program)).of(DROP) == []


@pytest.mark.parametrize("backlog", [2, 64])
def test_a_full_queue_is_told_first_and_explains_the_slow_connects(tmp_path, backlog):
    program = """
        import select, socket, sys
        server = socket.create_server(("127.0.0.1", 7000), backlog=int(sys.argv[1]))
        clients = [socket.socket() for _ in range(20)]
        for client in clients:
            client.setblocking(False)
            client.connect_ex(("127.0.0.1", 7000))
        server.listen(64)
        for client in clients:
            select.select([], [client], [])
    """
    recording = lens.run(tmp_path, python(program, backlog), "--probes", "tcp")
    if backlog == 64:
        assert recording.alarms() == []
        return
    cause, *effects = recording.alarms()
    assert (cause["kind"], cause["culprit"]) == ("net_drop", ["127.0.0.1:7000"])
    assert recording.total("lens.net.drops", {LOCAL_PORT: 7000}) == overflows() >= 17
    assert "net_connect_slow" in {effect["kind"] for effect in effects}, recording.result.stderr
    assert {effect["caused_by"] for effect in effects} == {"net_drop"}
    assert LISTEN_OVERFLOW in recording.result.stderr
