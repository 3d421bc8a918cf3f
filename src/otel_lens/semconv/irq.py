"""Names of the `irq` probe."""

from otel_lens.semconv.catalog import Metric, attribute, metric, verdict_kind

HANDLER = "irq.handler"

CPU = attribute("cpu.logical_number", "int", "The CPU, as the kernel numbers them.")
KIND = attribute("lens.irq.kind", "string", "`hard` for a device's interrupt, `soft` for deferred work.")
VECTOR = attribute(
    "lens.irq.vector", "string", "A softirq's name, such as `NET_RX`, or an IRQ's number and name."
)

TIME = metric(
    Metric(
        "lens.irq.time",
        "counter",
        "s",
        "Time in interrupt handlers, on all CPUs.",
        by=(KIND, VECTOR),
        event=HANDLER,
        measure="busy_time",
    )
)
CALLS = metric(
    Metric("lens.irq.calls", "counter", "{call}", "Runs of a handler.", by=(KIND, VECTOR), event=HANDLER)
)

IRQ_BUSY = verdict_kind("irq_busy", "A CPU spends its time on interrupts.")
