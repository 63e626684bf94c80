# Prometheus alert rules for pdproxy. docs/observability.md says what each metric means.
# Every replica reports the fleet-wide gauges in full, so they are combined with max or min, never summed.
groups:
  - name: pdproxy
    rules:
      - alert: PdproxyAbsent
        expr: absent(pdproxy_build_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pdproxy replica is being scraped.
          description: Either all replicas are down, or Prometheus cannot reach their admin listeners.

      - alert: PdproxyPoolCannotServe
        expr: min by (pool) (pdproxy_pool_can_serve) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} lacks usable endpoints in at least one replica.
          description: Its requests are refused. Run `pdproxy check` with the same settings.

      - alert: PdproxyErrors
        expr: |
          sum by (pool) (rate(pdproxy_requests_total{status=~"5.."}[5m]))
            / sum by (pool) (rate(pdproxy_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to pool {{ $labels.pool }} fail."
          description: pdproxy_refusals_total has the reasons, and the log's attempt_failed lines name the endpoints.

      - alert: PdproxyPromptMismatch
        # A counter's series starts at 1, which increase() alone would miss.
        expr: |
          sum by (pool) (
            increase(pdproxy_anomalies_total{kind="prompt_mismatch"}[15m]) > 0
            or pdproxy_anomalies_total{kind="prompt_mismatch"} unless pdproxy_anomalies_total offset 15m
          )
        labels: {severity: critical}
        annotations:
          summary: Prefill and decode count different tokens for the same prompt in pool {{ $labels.pool }}.
          description: Answers may be wrong. Give all its endpoints the same model, tokenizer and chat template.

      - alert: PdproxyJournalFailing
        expr: pdproxy_journal_failing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its {{ $labels.file }} file."
          description: The records wait in memory, and a restart would lose them. Free some disk space.

      - alert: PdproxyConfigRejected
        expr: pdproxy_config_rejected > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not load its config file."
          description: It runs on its old settings, and would not start again. `pdproxy status` shows the cause.

      - alert: PdproxyEndpointDown
        expr: |
          max by (pool, role, endpoint) (pdproxy_endpoint_healthy) == 0
            unless max by (pool, role, endpoint) (pdproxy_endpoint_draining) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} endpoint {{ $labels.endpoint }} is down.
          description: Run `pdproxy status` to see its state and the cause.

      - alert: PdproxyEndpointsFlapping
        expr: max by (pool) (sum by (pool, instance) (increase(pdproxy_ejections_total[30m]))) > 4
        labels: {severity: warning}
        annotations:
          summary: Endpoints of pool {{ $labels.pool }} keep being ejected.
          description: The log's endpoint_ejected lines name the endpoints and the causes.

      - alert: PdproxyConversationsWaiting
        expr: max by (pool) (pdproxy_waiting_conversations) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Conversations have been waiting for cache room in pool {{ $labels.pool }} for 10 minutes.
          description: The live conversations fill the caches. Add endpoints that compute prompts, or KV offloading.

      - alert: PdproxySaturated
        expr: max by (pool, role) (avg_over_time(pdproxy_saturation_ratio[5m])) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} endpoints of pool {{ $labels.pool }} are full.
          description: Add endpoints of that role.

      - alert: PdproxySlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (pool, le) (rate(pdproxy_ttft_seconds_bucket[5m])))
            > max by (pool) (pdproxy_ttft_target_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p90 time to first token in pool {{ $labels.pool }} is {{ $value | humanizeDuration }}.
          description: pdproxy_ttft_phase_seconds shows whether waiting, prefill or the handover takes the time.

      - alert: PdproxySlowTokens
        expr: |
          histogram_quantile(0.9, sum by (pool, le) (rate(pdproxy_tpot_seconds_bucket[5m])))
            > max by (pool) (pdproxy_tpot_target_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p90 time per token in pool {{ $labels.pool }} is {{ $value | humanizeDuration }}.
          description: Add decode endpoints, or raise tpot_target if the model is slower than that when idle.

      - alert: PdproxyNotSplitting
        expr: |
          sum by (pool) (rate(pdproxy_fallbacks_total[5m]))
            / sum by (pool) (rate(pdproxy_placements_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Decode computes {{ $value | humanizePercentage }} of the prompts in pool {{ $labels.pool }} because no prefill can.
          description: The prefill endpoints are down, or hand over no KV. Run `pdproxy check`.

      - alert: PdproxyCacheMisses
        expr: |
          sum by (pool) (rate(pdproxy_reported_tokens_total{kind="cached"}[15m]))
            / (sum by (pool) (rate(pdproxy_predicted_tokens_total{kind="cached"}[15m])) > 100) < 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} reports {{ $value | humanizePercentage }} of the cache hits that routing expects.
          description: Its engines do not report cached tokens, keep no prefix cache, or get traffic from elsewhere.

      - alert: PdproxyResponsesNotStored
        # A counter's series starts at 1, which increase() alone would miss.
        expr: |
          sum by (pool) (
            increase(pdproxy_anomalies_total{kind="not_stored"}[15m]) > 0
            or pdproxy_anomalies_total{kind="not_stored"} unless pdproxy_anomalies_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: Responses of pool {{ $labels.pool }} were delivered but could not be stored.
          description: Their clients cannot continue from them. The log's response_not_stored lines give the cause.

      - alert: PdproxyImpossibleUsage
        expr: |
          sum by (pool) (
            increase(pdproxy_anomalies_total{kind="impossible_usage"}[15m]) > 0
            or pdproxy_anomalies_total{kind="impossible_usage"} unless pdproxy_anomalies_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: An engine of pool {{ $labels.pool }} reported a token count that cannot be true.
          description: The request was billed by an estimate. Its log line has the anomaly and names the endpoints.

      - alert: PdproxyLedgerDegraded
        expr: pdproxy_ledger_degraded > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} routes without Redis."
          description: It serves on, but does not see the other replicas' load. The status page shows the cause.

      - alert: PdproxyLogLinesDropped
        expr: increase(pdproxy_log_dropped_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is losing log lines."
          description: Whatever reads its standard error is too slow, or has gone.
