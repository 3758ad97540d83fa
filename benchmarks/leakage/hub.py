"""What the hub can infer from the blinded totals and from the lengths of the messages."""

import numpy as np
from sklearn.linear_model import RidgeCV

from benchmarks.leakage.membership import Auc, find_best_auc
from fedledger_registry.selection import CANDIDATE_LENGTH
from tests.support.banks import MemoryHub

_EARLY_SELECTIONS = 12  # These are described one by one, and the later ones by their means.
_LATE_PARTS = 4


class RecordingHub(MemoryHub):
    """A hub that keeps a summary of each selection, and the length of every other message.

    The rest of its view is uniformly random to it, under the pairwise masks or the roster mask.
    """

    def __init__(self, bank_count: int) -> None:
        super().__init__(bank_count)
        self.sum_lengths: list[int] = []
        self.summaries: list[list[float]] = []

    def _add_vectors(self) -> None:
        super()._add_vectors()
        group_count, group_size = self._shape
        if not group_count:
            self.sum_lengths.append(len(self._vectors[0]))
            return
        total = np.add.reduce(self._vectors).view(np.int64)[: self._shape.request_length]
        groups = total.reshape(group_count, CANDIDATE_LENGTH, group_size)
        logs = np.log(np.abs(groups).astype(np.float32) + 1)
        denominators = logs[:, 1:].reshape(group_count, -1)
        ranks = np.sort(2 * logs[:, 0] - logs[:, 1] - logs[:, 2], axis=1)
        # These are the statistics that a group's secret scales do not change.
        levels = (np.array([0.1, 0.25, 0.75, 0.9, 0.99, 1]) * (group_size - 1)).astype(int)
        invariants = [
            *(ranks[:, levels] - ranks[:, [group_size // 2]]).T,
            denominators.std(axis=1),
            np.ptp(denominators, axis=1),
            np.square(logs[:, 1] - logs[:, 2]).mean(axis=1),
        ]
        other_length = len(self._vectors[0]) - self._shape.request_length
        means = np.mean([*invariants, denominators.mean(axis=1), ranks.mean(axis=1)], axis=1)
        self.summaries.append([group_count, other_length, *means])

    def get_features(self) -> np.ndarray:
        """Return the round's view as a vector whose length does not depend on the rows."""
        summaries = np.array(self.summaries)
        parts = np.array_split(summaries[_EARLY_SELECTIONS:], _LATE_PARTS)
        return np.concatenate(
            [
                np.pad(self.sum_lengths, (0, 8))[2:8],
                summaries[:_EARLY_SELECTIONS].ravel(),
                *(part.mean(axis=0) for part in parts),
            ]
        )


def predict_held_out(features: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Predict each run's `targets`, less their mean, by ridge regression on the other `groups`."""
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)
    predictions = np.empty(targets.shape)
    for group in np.unique(groups):
        is_test = groups == group
        ridge = RidgeCV(np.logspace(0, 4, 9)).fit(features[~is_test], targets[~is_test])
        predictions[is_test] = ridge.predict(features[is_test]) - targets[~is_test].mean(axis=0)
    return predictions


def measure_hub_membership(features: np.ndarray, is_member: np.ndarray, groups: np.ndarray) -> Auc:
    """Return the AUC of a hub that learns each fraud's effect from the runs of other `groups`.

    Those runs are on the same pool of rows, which is the most similar reference data possible.
    """
    scores = predict_held_out(features, is_member.astype(float), groups)
    return find_best_auc({"ridge": scores}, is_member, ~is_member)._replace(statistic="")
