"""Deterministic math, JIT compilation and array types: the lowest package of the node."""
