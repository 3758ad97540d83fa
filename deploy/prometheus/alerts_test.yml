# Run with: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a node that is down
    interval: 1m
    input_series:
      - series: up{job="fedledger"}
        values: 1 1 0x5
      - series: up{job="other"}
        values: 0x7
    alert_rule_test:
      - { eval_time: 2m, alertname: FedledgerNodeDown, exp_alerts: [] }
      - eval_time: 4m
        alertname: FedledgerNodeDown
        exp_alerts:
          - exp_labels: { severity: critical, job: fedledger }
            exp_annotations:
              summary: "The node cannot be scraped. Check its process and the scrape's token."

  - name: only a node that has served a model must be ready
    interval: 1m
    input_series:
      - series: fedledger_ready{instance="scoring"}
        values: 1 1 0x30
      - series: fedledger_served_version{instance="scoring",model="fraud"}
        values: 3 3 stale
      - series: fedledger_ready{instance="training"}
        values: 0x32
    alert_rule_test:
      - { eval_time: 3m, alertname: FedledgerNotReady, exp_alerts: [] }
      - eval_time: 30m
        alertname: FedledgerNotReady
        exp_alerts:
          - exp_labels: { severity: critical, instance: scoring }
            exp_annotations:
              summary: "The node would refuse payments. GET /ready gives the reason."

  - name: the first payment that fails at the node alerts
    interval: 1m
    input_series:
      - series: fedledger_refused_payments_total{reason="unavailable"}
        values: 0x4 1x20
      - series: fedledger_refused_payments_total{reason="invalid"}
        values: 0+1x25
    alert_rule_test:
      - { eval_time: 4m, alertname: FedledgerPaymentsFailing, exp_alerts: [] }
      - eval_time: 5m
        alertname: FedledgerPaymentsFailing
        exp_alerts:
          - exp_labels: { severity: critical, reason: unavailable }
            exp_annotations:
              summary: "The node refuses payments: unavailable."
      - { eval_time: 15m, alertname: FedledgerPaymentsFailing, exp_alerts: [] }

  - name: rejected requests alert above one percent
    interval: 1m
    input_series:
      - series: fedledger_request_seconds_count{operation="score",status="200"}
        values: 0+1000x20
      - series: fedledger_refused_payments_total{reason="invalid"}
        values: 0+50x20
      - series: fedledger_refused_payments_total{reason="unauthorized"}
        values: 0+2x20
    alert_rule_test:
      - { eval_time: 3m, alertname: FedledgerPaymentsRejected, exp_alerts: [] }
      - eval_time: 15m
        alertname: FedledgerPaymentsRejected
        exp_alerts:
          - exp_labels: { severity: critical, reason: invalid }
            exp_annotations:
              summary: "Over 1% of score requests are rejected as invalid."

  - name: a revoked version that is still served
    interval: 1m
    input_series:
      - series: fedledger_served_version_revoked{model="fraud"}
        values: 0 0 1
    alert_rule_test:
      - { eval_time: 1m, alertname: FedledgerServedVersionRevoked, exp_alerts: [] }
      - eval_time: 2m
        alertname: FedledgerServedVersionRevoked
        exp_alerts:
          - exp_labels: { severity: critical, model: fraud }
            exp_annotations:
              summary: "A revoked version of fraud still scores. Pin another, or stop serving."

  - name: only a swap that keeps waiting alerts
    interval: 1m
    input_series:
      - series: fedledger_waiting_versions{model="fraud",reason="payments"}
        values: 1x20
      - series: fedledger_waiting_versions{model="fraud",reason="file"}
        values: 1 1 0x18
    alert_rule_test:
      - { eval_time: 10m, alertname: FedledgerSwapWaiting, exp_alerts: [] }
      - eval_time: 20m
        alertname: FedledgerSwapWaiting
        exp_alerts:
          - exp_labels: { severity: warning, model: fraud, reason: payments }
            exp_annotations:
              summary: "A version of fraud cannot take over: payments."

  - name: one future-dated payment
    interval: 1m
    input_series:
      - series: fedledger_future_dated_transactions_total{model="fraud"}
        values: 0x4 1x5
    alert_rule_test:
      - { eval_time: 4m, alertname: FedledgerFutureDatedPayments, exp_alerts: [] }
      - eval_time: 6m
        alertname: FedledgerFutureDatedPayments
        exp_alerts:
          - exp_labels: { severity: warning, model: fraud }
            exp_annotations:
              summary: "Payments for fraud are dated in the future. Check the sender and the clock."

  - name: large drift for an hour
    interval: 1m
    input_series:
      - series: fedledger_score_drift{model="fraud"}
        values: 0.3x70
      - series: fedledger_score_drift{model="stable"}
        values: 0.2x70
    alert_rule_test:
      - { eval_time: 30m, alertname: FedledgerScoreDrift, exp_alerts: [] }
      - eval_time: 70m
        alertname: FedledgerScoreDrift
        exp_alerts:
          - exp_labels: { severity: warning, model: fraud }
            exp_annotations:
              summary: "The scores of fraud have drifted from the reference rows."

  - name: a clock that is three minutes slow
    interval: 1m
    input_series:
      - series: fedledger_clock_offset_seconds{instance="slow"}
        values: -180x5
      - series: fedledger_clock_offset_seconds{instance="right"}
        values: 1x5
    alert_rule_test:
      - { eval_time: 1m, alertname: FedledgerClockWrong, exp_alerts: [] }
      - eval_time: 5m
        alertname: FedledgerClockWrong
        exp_alerts:
          - exp_labels: { severity: warning, instance: slow }
            exp_annotations:
              summary: "The node's clock differs from the consortium's by over 30 seconds. Check NTP."

  - name: an unreachable ledger
    interval: 1m
    input_series:
      - series: fedledger_ledger_up
        values: 1 0x15
    alert_rule_test:
      - { eval_time: 5m, alertname: FedledgerLedgerUnreachable, exp_alerts: [] }
      - eval_time: 15m
        alertname: FedledgerLedgerUnreachable
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "The node cannot read the ledger. It keeps scoring, but sees no revocation."
