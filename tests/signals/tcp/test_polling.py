"""A process that polls a port until its server starts, beside those that really fail."""

import pytest
from lab import lens
from lab.watching import python
from verdicts.batches import APP, SECOND, Watch, connects, process

from otel_lens.model import Batch
from otel_lens.signals.tcp.polling import Polling

REFUSED, ACCEPTED = connects(20, "ECONNREFUSED"), connects(1)


def told(*seconds, run=True):
    """Returns the verdicts on these seconds' tallies, each with the second in which it came."""
    watch, polling, verdicts = Watch(whole_life=run), Polling(), []
    for second, tallies in enumerate(seconds):
        answered = polling.answered(Batch(0, SECOND, list(tallies)))
        verdicts += [(second, verdict) for verdict in watch.tick(*tallies, *answered)]
    return verdicts + [(None, verdict) for verdict in watch.finish()]


@pytest.mark.parametrize(
    "seconds",
    [
        [[REFUSED, ACCEPTED]],
        [[REFUSED], [REFUSED, ACCEPTED], *[[]] * 70],
        [*[[REFUSED]] * 29, [ACCEPTED]],
        [[REFUSED], *[[]] * 25, [ACCEPTED]],
        [[REFUSED, connects(1, "ETIMEDOUT", port=80)], [ACCEPTED]],
        [[connects(9, "ECONNREFUSED", to="::1")], [connects(1, to="127.0.0.1")]],
    ],
    ids=["at once", "soon", "29 s", "after a pause", "beside a stray failure", "localhost"],
)
def test_a_run_says_nothing_of_a_poll_that_gets_through(seconds):
    assert told(*seconds) == []


@pytest.mark.parametrize(
    "seconds",
    [
        [[REFUSED], []],
        [[REFUSED], [connects(1, owner=process("app", 9))]],
        [[REFUSED], [connects(1, port=80)]],
        [[REFUSED, connects(9, "ECONNREFUSED", port=80)], *[[]] * 15, [ACCEPTED]],
        [[connects(20, "ETIMEDOUT")], [ACCEPTED]],
        [[REFUSED, ACCEPTED]] * 3,
        [[ACCEPTED], [REFUSED]],
    ],
    ids=["never", "another process", "another port", "one of two", "timeouts", "flapping", "went down"],
)
def test_other_failures_are_still_told(seconds):
    assert [(one.kind, one.level, one.owner) for _, one in told(*seconds)] == [
        ("net_connect_fail", "caution", APP)
    ]


def test_a_run_tells_a_longer_outage_after_thirty_seconds():
    verdicts = told(*[[REFUSED]] * 35, [ACCEPTED])
    assert [(second, one.incident_state) for second, one in verdicts] == [(30, "opened"), (30, "raised")]


def test_a_live_incident_opens_at_once_and_closes_at_the_connect():
    (first, opened), (last, closed) = told([REFUSED], *[[]] * 14, [ACCEPTED], *[[]] * 70, run=False)
    assert (first, last, closed.incident_state, closed.incident_id) == (0, 15, "closed", opened.incident_id)
    assert closed.summary.endswith("it was retrying, and has now got through.")


@pytest.mark.system
def test_real_polling_leaves_no_alarm(netns, tmp_path):
    code = """
        import socket, time
        for _ in range(12):
            assert socket.socket().connect_ex(("127.0.0.1", 8125))
            time.sleep(0.1)
        with socket.create_server(("127.0.0.1", 8125)):
            socket.create_connection(("127.0.0.1", 8125))
    """
    recording = lens.run(tmp_path, python(code), "--probes", "tcp")
    assert recording.total("lens.tcp.connect.duration") == 13
    assert not recording.alarms() and "net_connect_fail" not in recording.result.stderr
