"""Shared code: identity, statements, the ledger, artifacts, the hub and evidence."""
