"""An OpenTelemetry-native eBPF agent that shows why a span was slow."""

__version__ = "0.1.0"
