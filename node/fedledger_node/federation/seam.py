"""The `Federation` protocol: the only interface from a training algorithm to the other banks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedledger_node.statistics.arrays import Int64Array
from fedledger_registry.selection import select_winners


@dataclass(frozen=True)
class Sensitivity:
    """The maximum that one row can add to an element of a sum, which sets the scale of the noise.

    Attributes:
        low: The bound.
        bounded: Whether a bound exists. Without one, the sum gets no noise and no privacy
            guarantee.
    """

    low: int
    bounded: bool = True


COUNT = Sensitivity(1)
"""Each row adds at most 1 to an element."""

PUBLIC = Sensitivity(0)
"""The values derive from earlier totals and not from rows, so they get no noise."""

UNBOUNDED = Sensitivity(0, bounded=False)
"""The values are a locally trained model, which one row can change entirely. They get no noise."""


type Summand = tuple[Int64Array, Sensitivity]
"""The arguments of one `Federation.sum`."""


@dataclass(frozen=True)
class Candidates:
    """One bank's part of a selection: groups of candidates, of which each group's best is opened.

    A candidate is a numerator and two denominators, each a sum over rows. Its rank is
    `numerator² / ((first + offset) · (second + offset))`.

    Attributes:
        values: This bank's sums, of shape (groups, 3, candidates). There may be no group, and a
            group has at least two candidates. A total must be below 2^28 times its sensitivity.
        numerator_sensitivity: The maximum that one row adds to a numerator.
        denominator_sensitivity: The maximum that one row adds to a denominator.
        offset: A public constant, which must be well above the noise on a denominator.
    """

    values: Int64Array
    numerator_sensitivity: int
    denominator_sensitivity: int
    offset: int

    @property
    def offsets(self) -> Int64Array:
        """What is added to a candidate's three totals before it is ranked."""
        return np.array([0, self.offset, self.offset])


class Federation(Protocol):
    """The banks of one round. Every bank must make the same sequence of calls."""

    @property
    def bank_count(self) -> int:
        """The number of banks that contribute to each sum."""

    @property
    def noise(self) -> float:
        """The standard deviation of the noise on a total, for a sensitivity of 1."""

    @property
    def private_seed(self) -> int:
        """A secret of this bank, to add to the seed with which it samples rows; 0 without noise.

        A member who knew which trees sample a row could find that pattern in their totals.
        """

    def sum(self, words: Int64Array, sensitivity: Sensitivity) -> Int64Array:
        """Add an integer array across all banks.

        Args:
            words: This bank's int64 values. The shape must be the same at every bank.
            sensitivity: The maximum that one row adds to an element of `words`.

        Returns:
            The elementwise total with its noise, in the shape of `words`. It is bit-identical at
            every bank.
        """

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[Int64Array, list[Int64Array]]:
        """Find the best candidate of each group over all banks, and open no other.

        Args:
            candidates: This bank's part of the candidates.
            summands: Ordinary sums, which share the selection's round trip.

        Returns:
            The winners, and the total of each of the `summands`. A winner is a row of its index in
            the group and its three noisy totals, without the offset. Both results are
            bit-identical at every bank. Unlike a sum, a winner can be altered by the hub.
        """


class Alone:
    """The `Federation` of a single bank, used for local models and for the pooled reference."""

    bank_count = 1
    noise = 0.0
    private_seed = 0

    def sum(self, words: Int64Array, sensitivity: Sensitivity) -> Int64Array:
        """Return `words` unchanged. No noise is added, so `sensitivity` is ignored."""
        return words

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[Int64Array, list[Int64Array]]:
        """Return the exact winners, and the `summands` unchanged."""
        winners = select_winners(candidates.values + candidates.offsets[:, None])
        winners[:, 1:] -= candidates.offsets
        return winners, [values for values, _ in summands]
