# Turns node.yaml into one for a host that is in no Kubernetes cluster.
#
#   GATEWAY_HOST=gateways.example.com otelcol-contrib --config node.yaml --config no-kubernetes.yaml
service:
  pipelines:
    traces:
      processors: [memory_limiter]
    metrics:
      processors: [memory_limiter]
