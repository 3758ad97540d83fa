# Alert rules for Fedledger nodes. The scrape job must be named "fedledger".
# docs/monitoring.md describes the metrics; alerts_test.yml holds the rules' unit tests.
groups:
  - name: fedledger-payments
    rules:
      - alert: FedledgerNodeDown
        expr: up{job="fedledger"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The node cannot be scraped. Check its process and the scrape's token.

      # A bank that only trains never serves a model, and is never ready.
      - alert: FedledgerNotReady
        expr: >
          fedledger_ready == 0
          and on (job, instance) last_over_time(fedledger_served_version[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The node would refuse payments. GET /ready gives the reason.

      - alert: FedledgerPaymentsFailing
        expr: increase(fedledger_refused_payments_total{reason=~"no_model|unavailable|error"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The node refuses payments: {{ $labels.reason }}."

      - alert: FedledgerPaymentsRejected
        expr: >
          rate(fedledger_refused_payments_total{reason=~"invalid|unauthorized"}[5m])
          > on (job, instance) group_left
          0.01 * sum by (job, instance) (rate(fedledger_request_seconds_count{operation="score"}[5m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of score requests are rejected as {{ $labels.reason }}."

      - alert: FedledgerServedVersionRevoked
        expr: fedledger_served_version_revoked == 1
        labels: { severity: critical }
        annotations:
          summary: "A revoked version of {{ $labels.model }} still scores. Pin another, or stop serving."

      - alert: FedledgerSwapWaiting
        expr: fedledger_waiting_versions > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A version of {{ $labels.model }} cannot take over: {{ $labels.reason }}."

      - alert: FedledgerFutureDatedPayments
        expr: increase(fedledger_future_dated_transactions_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Payments for {{ $labels.model }} are dated in the future. Check the sender and the clock."

      - alert: FedledgerScoreDrift
        expr: fedledger_score_drift >= 0.25
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The scores of {{ $labels.model }} have drifted from the reference rows."

  - name: fedledger-consortium
    rules:
      - alert: FedledgerClockWrong
        expr: abs(fedledger_clock_offset_seconds) > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The node's clock differs from the consortium's by over 30 seconds. Check NTP.

      - alert: FedledgerLedgerUnreachable
        expr: fedledger_ledger_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The node cannot read the ledger. It keeps scoring, but sees no revocation.
