"""The hub: challenge-response sessions, aggregation of masked vectors, and artifact storage."""
