"""Faults of TCP, UDP and name lookups."""

import time

from scoreboard.catalogue import Step, Truth, fault


@fault(
    "net_connect_fail",
    mild=1,
    severe=10,
    least=5,
    hold=0,
    step=Step("Check that the server is running", "% of connects succeed"),
)
def refused(stage, a_second, advice):
    port = stage.server() if advice else 7000
    app = stage.work("connect", port, rate=a_second)
    return Truth(f"127.0.0.1:{port}", app.log.failures, app.log.success_percent)


@fault("net_connect_slow", mild=50, severe=4, hold=0, step=Step("look for a firewall", "ms, slowest connect"))
def lost_syn(stage, one_in, advice):
    port = stage.server()
    lost = advice or stage.lose(f"tcp dport {port} tcp flags syn numgen inc mod {one_in} 0")
    app = stage.work("connect", port, rate=20, threads=10)
    return Truth(f"127.0.0.1:{port}", lost, app.log.longest_ms)


@fault("net_retrans", mild=20, severe=200, least=10)
def lossy_link(stage, a_second, _):
    port, began = stage.server(), time.monotonic()
    stage.lose(f"tcp dport {port} meta length > 500 numgen inc mod 3 0")
    stage.work("send", port, 1000, rate=2 * a_second, threads=a_second // 2)
    return Truth(f"127.0.0.1:{port}", lambda: stage.counter("TcpRetransSegs") / (time.monotonic() - began))


@fault(
    "net_drop",
    mild=2,
    severe=20,
    least=10,
    hold=0,
    step=Step("raise its listen backlog", "% of bursts accepted"),
)
def full_backlog(stage, a_second, advice):
    """A backlog of 8 holds 9."""
    app = stage.work("burst", 7000, 9 + a_second, 128 if advice else 8, rate=1)
    return Truth("127.0.0.1:7000", lambda: stage.counter("TcpExtListenOverflows"), app.log.success_percent)


@fault(
    "net_drop", mild=2, severe=20, least=10, hold=0, step=Step("raise its SO_RCVBUF", "% of bursts received")
)
def full_udp_buffer(stage, a_second, advice):
    """The smallest buffer holds two or three."""
    app = stage.work("datagrams", 7000, 3 + a_second, 100_000 if advice else 1, rate=1)
    return Truth("127.0.0.1:7000", lambda: stage.counter("UdpRcvbufErrors"), app.log.success_percent)


@fault("dns_slow", mild=200, severe=2000, least=100)
def slow_resolver(stage, ms, _):
    app = stage.work("lookup", f"{ms}.good.test", rate=50, threads=20)
    return Truth(f"{ms}.good.test", app.log.median_ms)


@fault(
    "dns_fail", mild=1, severe=10, least=5, hold=0, step=Step("Check the spelling", "% of lookups succeed")
)
def misspelt_name(stage, a_second, advice):
    app = stage.work("lookup", "db.good.test" if advice else "db.god.test", rate=a_second)
    return Truth("db.god.test", app.log.failures, app.log.success_percent)


@fault("time_budget", mild=200, severe=2000, least=100, hold=0)
def slow_peer(stage, ms, _):
    port = stage.server(ms / 1000)
    app = stage.work("request", port)
    return Truth(f"127.0.0.1:{port}", app.log.median_ms)
