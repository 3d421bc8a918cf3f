import pytest
from verdicts.batches import MS, process, steady

from otel_lens.model import Tally, Totals
from otel_lens.semconv.irq import CPU, HANDLER, KIND, VECTOR


def handlers(percent, cpu=3, vector="NET_RX", kind="soft"):
    attributes = {CPU: cpu, KIND: kind, VECTOR: vector}
    return Tally(HANDLER, process("kernel", None), attributes, Totals(1000, busy_ns=10 * percent * MS))


@pytest.mark.parametrize(("percent", "levels"), [(28, []), (30, ["caution"]), (60, ["warning"])])
def test_levels(percent, levels):
    verdicts = steady(handlers(percent), handlers(1, vector="TIMER"))
    assert [(verdict.level, verdict.culprit) for verdict in verdicts] == [(it, ("NET_RX",)) for it in levels]


def test_load_that_is_spread_over_cpus_is_healthy():
    assert steady(*(handlers(20, cpu) for cpu in range(16))) == []


def test_the_busiest_cpu_is_told_once_with_its_device():
    (verdict,) = steady(handlers(40), handlers(70, 5, "41 nvme0q3", "hard"))
    assert (verdict.culprit, verdict.evidence["cpu"], verdict.evidence["busy_cpus"]) == (
        ("IRQ 41 nvme0q3",),
        5,
        2,
    )
    assert "/proc/irq/41/" in verdict.next_step


def test_any_other_vector_has_words():
    assert steady(handlers(40, vector="RCU"))[0].case == "other"
