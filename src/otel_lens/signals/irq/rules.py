"""The rule on interrupt load."""

from typing import cast

from otel_lens.model import Tally
from otel_lens.model.culprits import DeviceName, EvidenceValue
from otel_lens.semconv.irq import CPU, HANDLER, IRQ_BUSY, KIND, VECTOR
from otel_lens.verdicts.measures import Grouping, busy, busy_ns, count, culprits, grouped
from otel_lens.verdicts.rule import Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Window

_BUSY = (
    "CPU {cpu} spends {busy:percent} of its time on interrupts, {culprit_share:mostly}"
    "{culprit:of many kinds}, and delays whatever else runs there ({busy_cpus:#CPU} over the limit)."
)

_WORDING = {
    "network": Wording(
        _BUSY,
        "Spread the network's work over more CPUs: see `ethtool -l DEVICE` for more queues, and run "
        "irqbalance. If the traffic is local, send fewer and larger packets. Keep latency-sensitive work off "
        "CPU {cpu}.",
    ),
    "device": Wording(
        _BUSY,
        "See the device's rate with `watch -d grep -w {irq}: /proc/interrupts`. Spread it with irqbalance or "
        "`/proc/irq/{irq}/smp_affinity_list`, or keep latency-sensitive work off CPU {cpu}.",
    ),
    "other": Wording(
        _BUSY,
        "See which counts rise with `watch -d cat /proc/softirqs /proc/interrupts`, and what runs with "
        "`sudo perf top -C {cpu}`. Keep latency-sensitive work off CPU {cpu}.",
    ),
}


def _cpu(tally: Tally) -> int:
    return cast(int, tally.attributes[CPU])


def _vector(tally: Tally) -> str:
    vector = str(tally.attributes[VECTOR])
    return f"IRQ {vector}" if tally.attributes[KIND] == "hard" else vector


@rule(
    IRQ_BUSY,
    probe="irq",
    reads=(HANDLER,),
    measure="The percentage of one CPU that interrupts take",
    caution=30,
    warning=60,
    wording=_WORDING,
)
def irq_busy(window: Window, limits: Limits) -> list[Finding]:
    """Judges only the host's busiest CPU, so that load that moves between CPUs stays one incident."""

    def share(handlers: list[Tally]) -> float:
        return min(1.0, busy_ns(handlers) / 1e9 / window.seconds)

    cpus = grouped(window.tallies(HANDLER), _cpu)
    cpu, handlers = max(cpus.items(), key=lambda item: busy_ns(item[1]))
    if not (level := limits.level(100 * share(handlers))):
        return []
    named = culprits(handlers, Grouping(DeviceName, _vector), weight=busy)
    evidence: dict[str, EvidenceValue] = {
        "cpu": cpu,
        "busy": share(handlers),
        "busy_cpus": sum(100 * share(own) >= limits.caution for own in cpus.values()),
        "rate": count(handlers) / window.seconds,
        "culprit_share": named.share,
    }
    top = str(max(grouped(handlers, _vector).values(), key=busy_ns)[0].attributes[VECTOR])
    case = "network" if top.startswith("NET_") else "other"
    if (number := top.partition(" ")[0]).isdigit():
        case, evidence["irq"] = "device", int(number)
    return [Finding(level, case, named.names, evidence, handlers)]
