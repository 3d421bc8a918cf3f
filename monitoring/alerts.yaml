# Prometheus rules for otel-lens. They need `host.name` as a label on every series, as the files in
# collector-config/ give it, and `lens_node`, as prometheus.yaml does.
# docs/fleet.md says what to do about each alert.
groups:
  - name: otel-lens
    rules:
      # The agent has held each incident back already, so these two do not wait.
      - alert: LensWarning
        expr: sum by (host_name, job, k8s_namespace_name, k8s_pod_name, lens_verdict_kind) (lens_incidents_open{lens_verdict_level="warning"}) > 0
        labels:
          severity: warning
        annotations: &incident
          summary: "{{ $labels.job }} on {{ $labels.host_name }} has an open {{ $labels.lens_verdict_kind }} incident."
          description: "Search its traces for lens.verdict.kind={{ $labels.lens_verdict_kind }}: the verdict names the culprit and the next step."
      - alert: LensCaution
        expr: sum by (host_name, job, k8s_namespace_name, k8s_pod_name, lens_verdict_kind) (lens_incidents_open{lens_verdict_level="caution"}) > 0
        labels:
          severity: info
        annotations: *incident

      # A counter first appears with its first drops in it, which increase() cannot see. The span budget
      # and the limits on series drop by design, and change no total.
      - alert: LensDropping
        expr: |
          sum by (host_name, lens_probe, lens_drop_reason) (
            (lens_agent_dropped_total{lens_drop_reason!~"span_budget|metric_overflow"} unless last_over_time(lens_agent_dropped_total[5m] offset 10m))
            or increase(lens_agent_dropped_total{lens_drop_reason!~"span_budget|metric_overflow"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "otel-lens on {{ $labels.host_name }} is dropping data ({{ $labels.lens_probe }}: {{ $labels.lens_drop_reason }})."
          description: "Its spans or totals may be incomplete. Read the agent's log on that host."

      # A Collector serves a dead agent's last value for minutes, so the test is change, not presence.
      # A node that was scaled down is no longer a target, so it has no `up`. One that does not answer gets
      # a few minutes more, for discovery to notice that it is gone. Metrics that are pushed have no target.
      - alert: LensAgentSilent
        expr: |
          group by (host_name) (
            last_over_time(lens_agent_heartbeat_total[1d])
            and on (lens_node) (up == 1 or (up and max_over_time(up[8m]) == 0))
            or last_over_time(lens_agent_heartbeat_total{lens_node=""}[1d])
          )
          unless on (host_name) changes(lens_agent_heartbeat_total[3m]) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "otel-lens on {{ $labels.host_name }} has gone silent."
          description: "The agent has stopped or stalled, or its Collector has. Nothing on that host is being judged."

      - alert: LensProbeOff
        expr: max by (host_name, lens_probe, lens_probe_reason) (lens_agent_probe_status{lens_probe_state="off"}) > 0
        labels:
          severity: info
        annotations:
          summary: "The {{ $labels.lens_probe }} probe is off on {{ $labels.host_name }}."
          description: "{{ $labels.lens_probe_reason }}. Run `otel-lens check` there for the remedy."
