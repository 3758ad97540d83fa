"""The types that the feature pipeline passes to a training algorithm."""

from dataclasses import dataclass

from fedledger_node.statistics.arrays import BoolArray, Float32Array

Matrix = Float32Array
"""A C-contiguous array of shape (features, rows), with NaN for a missing value."""

MAX_CATEGORIES = 127


@dataclass(frozen=True)
class Feature:
    """One encoded feature, which is one index along the first axis of a `Matrix`."""

    name: str
    categories: int = 0
    """Zero for a numeric feature. Otherwise the values are codes from 0 to `categories - 1`."""


@dataclass(frozen=True)
class Rows:
    """A bank's training set: the encoded features, their values, and a label per row."""

    features: tuple[Feature, ...]
    values: Matrix
    labels: BoolArray
