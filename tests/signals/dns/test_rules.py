import pytest
from verdicts.batches import APP, Watch, steady, totals

from otel_lens.model import Tally
from otel_lens.semconv.dns import LOOKUP, NAME, OTHER_NAMES


def lookups(count, name="db.example.org", error=None, ms=1):
    return Tally(LOOKUP, APP, {NAME: name, **({"error.type": error} if error else {})}, totals(count, ms))


@pytest.mark.parametrize(("ms", "levels"), [(50, []), (300, ["caution"]), (5000, ["warning"])])
def test_slow_lookups(ms, levels):
    verdicts = steady(lookups(95, "web.example.org"), lookups(5, ms=ms))
    assert [(verdict.level, verdict.culprit) for verdict in verdicts] == [
        (it, ("db.example.org",)) for it in levels
    ]


@pytest.mark.parametrize(("count", "levels"), [(4, []), (5, ["caution"]), (50, ["warning"])])
@pytest.mark.parametrize("error", ["EAI_NONAME", "EAI_AGAIN", "EAI_SYSTEM"])
def test_failures(count, levels, error):
    assert [verdict.level for verdict in Watch().tick(lookups(count, error=error))] == levels


def test_a_name_with_one_address_family_is_healthy():
    assert steady(lookups(20), lookups(20, error="EAI_NODATA")) == []


def test_a_nameserver_that_fails_now_and_then_is_not():
    assert steady(lookups(20), lookups(20, error="EAI_AGAIN"))[0].case == "no_answer"


@pytest.mark.parametrize("names", [[f"site{number}.com" for number in range(20)], [OTHER_NAMES] * 20])
def test_no_culprit_is_made_up(names):
    (verdict,) = Watch().tick(*(lookups(1, name, "EAI_NONAME") for name in names))
    assert verdict.culprit == () and "many different names" in verdict.summary
