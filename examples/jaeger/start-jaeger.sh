#!/bin/sh
# compose.yaml without Docker: Jaeger v2 from PATH, with its traces in memory, reachable from this machine only.
# OTLP listens on localhost as it is; the web UI and the query API would listen everywhere.
exec jaeger \
    --set=extensions.jaeger_query.http.endpoint=localhost:16686 \
    --set=extensions.jaeger_query.grpc.endpoint=localhost:16685
