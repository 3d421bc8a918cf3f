"""A batch's digest is worked out once, and a filtered window has its own."""

from export.samples import AGENT

from otel_lens.model import Batch, Owner, Tally, Totals
from otel_lens.semconv.tcp import CONNECT
from otel_lens.verdicts.measures import count
from otel_lens.verdicts.window import Period, SlidingWindow


def test_each_batch_is_digested_once_and_a_filtered_copy_afresh():
    recent, digested = SlidingWindow(), []

    def events(tick, event):
        digested.append(count(tick.tallies(event)))
        return digested[-1]

    for number in range(1, 14):
        recent.add(Period.of(Batch(0, 10**9, [Tally(CONNECT, Owner(AGENT), {}, Totals(number))])))
        assert recent.window().digests(events, CONNECT) == list(range(1, number + 1))[-10:]
    assert digested == list(range(1, 14))
    assert recent.window().only([CONNECT], lambda tally: False).digests(events, CONNECT) == [0] * 10
