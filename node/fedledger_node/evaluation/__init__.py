"""Evaluating versions on a bank's holdout rows, alone and jointly with the other banks."""
