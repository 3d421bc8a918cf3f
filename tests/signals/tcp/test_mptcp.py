"""Apart from test_tcp.py, whose tests also run on kernels that have no MPTCP."""

import socket

from lab.watching import python

from otel_lens.semconv.tcp import CONNECT

PROBES = "tcp"
CLIENT = """
    import socket
    for port in [7000] * 5 + [7001] * 3:
        with socket.socket(proto=socket.IPPROTO_MPTCP) as client:
            client.connect_ex(("127.0.0.1", port))
"""


def test_a_multipath_connect_counts_once_though_it_has_two_sockets(netns, watch):
    with socket.socket(proto=socket.IPPROTO_MPTCP) as server:
        server.bind(("127.0.0.1", 7000))
        server.listen()
        seen = watch(python(CLIENT))
    assert seen.total(CONNECT, {"network.peer.port": 7000, "error.type": None}).count == 5
    assert seen.total(CONNECT, {"network.peer.port": 7001, "error.type": "ECONNREFUSED"}).count == 3
    assert seen.total(CONNECT).count == 8
