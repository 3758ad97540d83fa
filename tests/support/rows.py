"""Small labelled data sets for training tests, and their partitioning among banks."""

import numpy as np

from fedledger_node.features.rows import Feature, Rows

FEATURES = (Feature("amount"), Feature("nullable"), Feature("shop", 12), Feature("noise"))


def make_rows(row_count=6000, seed=0):
    """Return rows in which fraud depends on a number, a missing value and a set of categories."""
    rng = np.random.default_rng(seed)
    amount = rng.lognormal(3, 1, row_count)
    nullable = np.where(rng.random(row_count) < 0.15, np.nan, rng.normal(size=row_count))
    shop = rng.integers(0, 12, row_count)
    margin = -5 + 3.5 * (amount > 60) + 3 * np.isnan(nullable) + 3 * np.isin(shop, [1, 4, 9])
    labels = rng.random(row_count) < 1 / (1 + np.exp(-margin))
    values = np.array([amount, nullable, shop, rng.normal(size=row_count)], np.float32)
    return Rows(FEATURES, values, labels)


def take_rows(rows, selector):
    """Return the `rows` that the NumPy index `selector` selects."""
    return Rows(
        rows.features, np.ascontiguousarray(rows.values[:, selector]), rows.labels[selector]
    )


def partition_rows(rows, bank_count, seed=0):
    """Partition `rows` among `bank_count` banks, in uneven sizes and in shuffled order."""
    rng = np.random.default_rng(seed)
    bank_of_row = rng.choice(
        bank_count, len(rows.labels), p=rng.dirichlet(np.full(bank_count, 2.0))
    )
    return [
        take_rows(rows, rng.permutation(np.flatnonzero(bank_of_row == i)))
        for i in range(bank_count)
    ]
