"""Averaged mode: each bank trains a local model, and the local models are aggregated."""
