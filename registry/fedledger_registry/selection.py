"""Selecting the best candidate of each group. The hub and a single bank run the same function.

A candidate is three signed integers: a numerator and two denominators. Its rank is
`numerator² / (first denominator · second denominator)`. The hub does not know what they stand for.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CANDIDATE_LENGTH = 3
WINNER_LENGTH = 1 + CANDIDATE_LENGTH
"""A winner is its index in the group, followed by its candidate's integers."""


class SelectionShape(NamedTuple):
    """The candidates at the start of a vector. The elements after them are an ordinary sum."""

    group_count: int = 0
    group_size: int = 0

    @property
    def request_length(self) -> int:
        """The number of elements that the candidates take."""
        return self.group_count * CANDIDATE_LENGTH * self.group_size

    @property
    def response_length(self) -> int:
        """The number of elements that the winners take."""
        return self.group_count * WINNER_LENGTH

    def get_response_length(self, vector_length: int) -> int:
        """Return the length of the response to a whole vector of `vector_length` elements."""
        return vector_length - self.request_length + self.response_length


NO_SELECTION = SelectionShape()


def select_winners(candidates: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the highest-ranked candidate of each group, or the first of several that tie.

    Args:
        candidates: The totals, of shape (groups, `CANDIDATE_LENGTH`, candidates).

    Returns:
        The winners, of shape (groups, `WINNER_LENGTH`).
    """
    denominators = np.multiply(candidates[:, 1], candidates[:, 2], dtype=np.float64)
    ranks = np.square(candidates[:, 0], dtype=np.float64)
    ranks /= np.maximum(denominators, 1, out=denominators)
    indices = ranks.argmax(axis=1)
    return np.column_stack([indices, candidates[np.arange(len(indices)), :, indices]])


def reduce_total(total: NDArray[np.uint64], shape: SelectionShape) -> NDArray[np.uint64]:
    """Return `total` with each group of candidates replaced by its winner."""
    if shape == NO_SELECTION:
        return total
    candidates = total[: shape.request_length].view(np.int64)
    winners = select_winners(candidates.reshape(shape.group_count, CANDIDATE_LENGTH, -1))
    return np.concatenate([winners.view(np.uint64).ravel(), total[shape.request_length :]])
