"""Small workloads with real faults, for `otel-lens demo`. Each is healthy if `faulty` is false."""
