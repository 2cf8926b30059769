groups:
  - name: logparity
    rules:
      - alert: LogparityAuditDiffers
        expr: sum by (job) (increase(logparity_audits_total{outcome="differed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: An audit found other values than were sent. The log names the request.

      - alert: LogparityReplicasDisagree
        expr: sum by (job) (rate(logparity_canaries_total{outcome="differed"}[5m])) > 0
        for: 30m # a rolling update is over sooner
        labels: {severity: warning}
        annotations:
          summary: The server's replicas give logprobs different meanings, so requests cost extra calls.

      - alert: LogparityLacksTokenizer
        expr: max by (job) (logparity_models_without_tokenizer) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model's tokenizer is missing, so requests for logprobs fail. The log has the cause and the remedy.

      - alert: LogparityRefusesMany
        expr: |
          sum by (job, clause) (rate(logparity_refusals_total[10m]))
            / on (job) group_left sum by (job) (rate(logparity_requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are refused under clause {{ $labels.clause }}. See /capabilities.

      - alert: LogparityExtraCalls
        expr: |
          sum by (job) (rate(logparity_extra_upstream_calls_total[10m]))
            / sum by (job) (rate(logparity_requests_total[10m])) > 10
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A request costs over ten further upstream calls. See logparity_repairs_total.

      - alert: LogparityMemoryIsShort
        expr: avg_over_time(logparity_memory_reserved_bytes[10m]) / logparity_memory_budget_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests hold over 80% of their memory. Raise --max-memory, or add replicas.

      - alert: LogparityFailsRequests
        expr: |
          sum by (job) (rate(logparity_errors_total{code=~"overloaded|not_ready|internal_error|misconfigured"}[5m]))
            / sum by (job) (rate(logparity_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The proxy itself fails over 1% of requests. See logparity_errors_total.
