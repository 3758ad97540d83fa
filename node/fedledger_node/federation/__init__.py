"""Secure aggregation of integer vectors across banks, and the pooled statistics built on it."""
