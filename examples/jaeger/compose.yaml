# Jaeger, with its traces in memory, reachable from this machine only.
services:
  jaeger:
    image: jaegertracing/jaeger:2.12.0
    ports:
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP
      - 127.0.0.1:16686:16686 # web UI and query API
