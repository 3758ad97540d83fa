"""The banks' secret weights cancel in every mean."""

import numpy as np
import pytest

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.averaging.vectors import MIN_PACKED_PARAMETERS, fit_by_averaging
from fedledger_node.learning.family import Averaged, Params, ignore_progress
from tests.support.banks import run_banks


class ConstantLearner:
    """Every bank's local vector is all ones, so every weighted mean must be too."""

    def __init__(self, row_count, row_bound, size):
        self.weight = row_count
        self.row_bound = row_bound
        self.initial = np.zeros(size)

    def improve(self, vector, step):
        return np.ones(len(vector))

    def predictor(self, vector):
        return vector


@pytest.mark.parametrize(
    ("row_bound", "size"), [(1.0, 3), (None, 3), (None, MIN_PACKED_PARAMETERS)]
)
def test_weighted_mean_is_independent_of_secret_weights(row_bound, size):
    rows = Rows((Feature("a"),), np.zeros((1, 1), np.float32), np.zeros(1, np.bool_))

    def program(row_count, federation):
        strategy = Averaged(lambda *_: ConstantLearner(row_count, row_bound, size))
        return fit_by_averaging(strategy, rows, Params(), federation, ignore_progress)

    vector = run_banks(program, [5000, 7001, 9999], 1.0, bank_weights=[1.3, 1.2, 1.25])[0]
    np.testing.assert_allclose(vector, 1, atol=1e-3)
