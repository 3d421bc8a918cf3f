"""The real agent through each way in which a backend fails. benchmarks/outage.py has memory and time."""

import threading

import pytest
from lab import lens, outage
from lab.receiver import Receiver

pytestmark = [
    pytest.mark.usefixtures("netns"),
    pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"]),
]

PORT = 4300


def lost(backend):
    points = backend.points("lens.agent.dropped")
    return {
        p.attributes["lens.drop.reason"]: p.value for p in points if p.attributes["lens.probe"] == "export"
    }


def test_every_span_arrives_once_or_is_counted_and_totals_are_whole(protocol, tmp_path):
    output, made = tmp_path / "recording.jsonl", 0
    with outage.agent(protocol, PORT, "--output", output) as agent:

        def connect():
            nonlocal made
            agent.connect(23)
            made += 23

        def seen():
            """The spans that were offered, taken or not."""
            requests = [request.message for request in backend.requests if request.signal == "traces"]
            scopes = [
                scope for one in requests for entry in one.resource_spans for scope in entry.scope_spans
            ]
            return {span.span_id for scope in scopes for span in scope.spans}

        def meet(answer):
            backend.answers["traces"].append(answer)
            connect()
            backend.wait(lambda: not backend.answers["traces"])

        connect()
        agent.heard("/v1/traces:" if protocol != "grpc" else "UNAVAILABLE")  # refused
        with Receiver(protocol, port=PORT) as backend:
            backend.wait(lambda: len(seen()) == made)

            released = threading.Event()
            backend.answers["metrics"].append(outage.stalling(protocol, released))
            meet(outage.stalling(protocol, released))
            connect()
            backend.wait(lambda: not backend.answers["metrics"])
            released.set()

            backend.answers["metrics"] += [outage.throttling(protocol, 1), outage.redirecting(protocol)]
            meet(outage.throttling(protocol, 1))
            meet(outage.redirecting(protocol))
            meet(outage.rejecting_one(protocol))
            connect()
            backend.wait(lambda: len(seen()) == made and not backend.answers["metrics"])

            def accounted():
                spans_lost = sum(count for reason, count in lost(backend).items() if "spans" in reason)
                total = sum(point.value for point in backend.points("lens.tcp.connect.duration"))
                taken = len(backend.spans()) - 1  # it keeps the one that it said it rejected
                return taken + spans_lost == total == made

            backend.wait(accounted)
            agent.stop()

    identifiers = [span.message.span_id for span in backend.spans()]
    assert accounted() and len(set(identifiers)) == len(identifiers)
    assert {one.hex() for one in seen()} == {span.span_id for span in lens.Recording(output).all_spans}
    turned_away = {"spans_rejected", "points_rejected"}
    if protocol != "grpc":
        turned_away = {"spans_rejected", "spans_redirected", "points_redirected"}
    assert turned_away <= set(lost(backend))


def test_what_a_dead_backend_never_got_is_counted_in_the_log_and_the_recording(protocol, tmp_path):
    with outage.agent(protocol, PORT, "--output", tmp_path / "recording.jsonl") as agent:
        agent.connect(23)
        agent.stop()
    recording = lens.Recording(tmp_path / "recording.jsonl")
    assert ": 23 spans." in agent.log
    assert recording.total("lens.agent.dropped", {"lens.drop.reason": "spans_undelivered"}) == 23
    assert len(recording.all_spans) == 23
