"""Versions that a bank trains or imports alone, and trials of shared hyperparameters."""
