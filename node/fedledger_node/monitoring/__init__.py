"""Monitoring a node and its models: drift, daily metrics, recalibration, Prometheus and logs."""
