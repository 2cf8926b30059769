# For `promtool test rules`. In each case the job `calm` is near the threshold, and must stay silent.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'logparity_audits_total{job="a", outcome="differed"}', values: 0 0 1+0x30}
      - {series: 'logparity_audits_total{job="calm", outcome="agreed"}', values: 0+5x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: LogparityAuditDiffers
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations: {summary: An audit found other values than were sent. The log names the request.}
      - {eval_time: 25m, alertname: LogparityAuditDiffers}

  - interval: 1m
    input_series:
      - {series: 'logparity_models_without_tokenizer{job="a"}', values: 1+0x10}
      - {series: 'logparity_models_without_tokenizer{job="calm"}', values: 1+0x3 0+0x7}
    alert_rule_test:
      - eval_time: 6m
        alertname: LogparityLacksTokenizer
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: A model's tokenizer is missing, so requests for logprobs fail. The log has the cause and the remedy.

  - interval: 1m
    input_series:
      - {series: 'logparity_canaries_total{job="a", outcome="differed"}', values: 0+30x40}
      - {series: 'logparity_canaries_total{job="calm", outcome="differed"}', values: 0+30x20 600+0x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: LogparityReplicasDisagree}
      - eval_time: 35m
        alertname: LogparityReplicasDisagree
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: The server's replicas give logprobs different meanings, so requests cost extra calls.

  - interval: 1m
    input_series:
      - {series: 'logparity_requests_total{job="a", status="200"}', values: 0+1000x40}
      - {series: 'logparity_refusals_total{job="a", clause="V7"}', values: 0+60x40}
      - {series: 'logparity_extra_upstream_calls_total{job="a"}', values: 0+11000x40}
      - {series: 'logparity_errors_total{job="a", code="overloaded"}', values: 0+20x40}
      - {series: 'logparity_requests_total{job="calm", status="200"}', values: 0+1000x40}
      - {series: 'logparity_refusals_total{job="calm", clause="V7"}', values: 0+40x40}
      - {series: 'logparity_extra_upstream_calls_total{job="calm"}', values: 0+9000x40}
      - {series: 'logparity_errors_total{job="calm", code="upstream_error"}', values: 0+500x40}
    alert_rule_test:
      - eval_time: 35m
        alertname: LogparityRefusesMany
        exp_alerts:
          - exp_labels: {job: a, clause: V7, severity: warning}
            exp_annotations: {summary: Over 5% of requests are refused under clause V7. See /capabilities.}
      - eval_time: 35m
        alertname: LogparityExtraCalls
        exp_alerts:
          - exp_labels: {job: a, severity: info}
            exp_annotations: {summary: A request costs over ten further upstream calls. See logparity_repairs_total.}
      - eval_time: 35m
        alertname: LogparityFailsRequests
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations: {summary: The proxy itself fails over 1% of requests. See logparity_errors_total.}

  - interval: 1m
    input_series:
      - {series: 'logparity_memory_budget_bytes{job="a"}', values: 100+0x20}
      - {series: 'logparity_memory_reserved_bytes{job="a"}', values: 85+0x20}
      - {series: 'logparity_memory_budget_bytes{job="calm"}', values: 100+0x20}
      - {series: 'logparity_memory_reserved_bytes{job="calm"}', values: 75+0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: LogparityMemoryIsShort
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations: {summary: "Requests hold over 80% of their memory. Raise --max-memory, or add replicas."}
