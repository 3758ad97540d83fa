"""Adding one row changes no element of a sum by more than its declared sensitivity."""

from dataclasses import replace

import numpy as np
import pytest

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.families import FAMILIES
from fedledger_node.learning.family import ignore_progress
from fedledger_node.learning.sums import compute_clip_limits


class RecordingFederation:
    """Records each sum and reports a noise level. It can replay the totals of another run."""

    bank_count = 3
    noise = 1.0

    def __init__(self, replayed_sums=None):
        self.sums = []
        self._replayed_sums = replayed_sums

    def sum(self, vector, sensitivity):
        self.sums.append((vector.copy(), sensitivity))
        return self._replayed_sums[len(self.sums) - 1][0] if self._replayed_sums else vector


@pytest.mark.parametrize("label", [False, True])
@pytest.mark.parametrize(
    "name, parameters",
    [
        ("logistic_regression", {"class_weight": 3}),
        ("svm", {"kernel": "linear"}),
        ("svm", {"components": 32}),
        ("naive_bayes", {}),
        ("knn", {"prototypes": 8}),
    ],
)
def test_extreme_row_stays_within_declared_sensitivity(name, parameters, label):
    values = np.random.default_rng(0).normal(size=(3, 1500)).astype(np.float32)
    rows = Rows(tuple(map(Feature, "abc")), values, values[0] + values[1] > 1.5)
    extreme = np.float32([[-1e9 if label else 1e9], [-40 if label else 40], [np.nan]])
    extended_rows = replace(
        rows, values=np.hstack([values, extreme]), labels=np.append(rows.labels, label)
    )
    family = FAMILIES[name]
    first_run = RecordingFederation()
    family.fit(rows, family.params(**parameters), first_run, ignore_progress)
    second_run = RecordingFederation(first_run.sums)
    family.fit(extended_rows, family.params(**parameters), second_run, ignore_progress)

    assert len(first_run.sums) == len(second_run.sums)
    for (vector, sensitivity), (changed, _) in zip(first_run.sums, second_run.sums, strict=True):
        assert sensitivity.bounded
        assert np.abs(changed - vector).max(initial=0) <= sensitivity.low * 1.001


def test_noisy_clip_limits_track_small_values_and_keep_rare_categories():
    small = np.linspace(0, 0.05, 50_000)
    indices = np.arange(50_000)
    values = np.float32([small, small * 1000, indices < 20, indices < 60, indices < 9000])
    assert compute_clip_limits(values, 50_000, RecordingFederation()).tolist() == [
        1 / 16,
        64,
        1,
        1,
        1,
    ]
