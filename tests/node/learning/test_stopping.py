"""The validation rows of early stopping."""

import numpy as np
import pytest

from fedledger_node.learning.family import StoppingParams
from fedledger_node.learning.stopping import get_validation_mask
from tests.support.banks import run_banks
from tests.support.rows import make_rows


@pytest.mark.parametrize(("noise_multiplier", "is_repeatable"), [(0.0, True), (1.0, False)])
def test_plan_determines_validation_rows_only_without_noise(noise_multiplier, is_repeatable):
    def select_rows(rows, federation):
        return get_validation_mask(rows, StoppingParams(patience=1), federation)

    banks = [make_rows(1000)] * 3
    first, second = (run_banks(select_rows, banks, noise_multiplier, seed)[0] for seed in (0, 1))
    assert np.array_equal(first, second) == is_repeatable
    assert first.mean() == pytest.approx(0.1, abs=0.04)
