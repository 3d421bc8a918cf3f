#!/bin/sh
# The shop on 127.0.0.1:8000, traced by OpenTelemetry's stock instrumentation. Arguments go to gunicorn.
cd "$(dirname "$0")" || exit
venv=${SHOP_VENV:-.venv}
export OTEL_SERVICE_NAME=shop OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
# Jaeger takes only traces. They leave every second, not every five, so that a trace is soon whole.
export OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none OTEL_BSP_SCHEDULE_DELAY=1000
exec "$venv/bin/python" "$venv/bin/opentelemetry-instrument" \
    "$venv/bin/python" -m gunicorn --bind "127.0.0.1:${SHOP_PORT:-8000}" --workers 2 --threads 8 \
    --no-control-socket "$@" shop:app
