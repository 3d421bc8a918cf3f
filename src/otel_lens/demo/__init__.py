"""Small workloads with real faults, for `otel-lens demo`. Each has a healthy twin."""
