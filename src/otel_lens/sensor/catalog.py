"""Every signal's probe, by name."""

from otel_lens import signals
from otel_lens.sensor.probe import Probe

PROBES: dict[str, type[Probe]] = {module.PROBE.name: module.PROBE for module in signals.modules("probe.py")}
