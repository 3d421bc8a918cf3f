# Replays a recording (otel-lens run --output FILE): its traces go to Jaeger, and its final totals are
# served for Prometheus on port 8889. The Collector keeps running after the last line; stop it with Ctrl-C.
#
#   RECORDING=train.jsonl otelcol-contrib --config replay.yaml
receivers:
  otlpjsonfile:
    include: ["${env:RECORDING}"]
    start_at: beginning
    max_log_size: 64MiB # a longer line is cut and lost; the default is 1 MiB

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT:-localhost:4317}
    tls:
      insecure: true # as Jaeger comes; remove for one that has a certificate
    sending_queue:
      block_on_overflow: true # a file is read faster than it can be sent
  prometheus:
    endpoint: ${env:LISTEN_HOST:-localhost}:8889
    metric_expiration: 24h

service:
  telemetry:
    metrics:
      level: none # a Jaeger on this machine has port 8888
  pipelines:
    traces:
      receivers: [otlpjsonfile]
      exporters: [otlp_grpc/jaeger]
    metrics:
      receivers: [otlpjsonfile]
      exporters: [prometheus]
