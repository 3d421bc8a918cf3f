"""An OpenTelemetry-native eBPF agent that shows why a span was slow."""
