"""Naive Bayes, with categorical distributions for categories and bins, and Gaussian otherwise."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from fedledger_node.features.fitting import Encodings
from fedledger_node.features.rows import Feature, Matrix, Rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.averaging.vectors import fit_by_averaging
from fedledger_node.learning.family import Arrays, Averaged, Family, WeightedParams, count_classes
from fedledger_node.learning.predictors import log_odds_of, require_arrays, require_valid, sigmoid
from fedledger_node.learning.sums import compute_clip_limits
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.portable import log

_MIN_VARIANCE = 1e-9
# The counts by bin and category get this multiple of the noise, because a row is in one of them for
# each feature. It is below `FINE_COUNT` because there are few bins and the counts are the model.
_COUNT_NOISE_FACTOR = 2
_BIN_FEATURE_NAME = re.compile(r"(.*):bin\d+")


class BayesParams(WeightedParams):
    """The parameters of naive Bayes."""

    steps: int = Field(1, ge=1, le=1, description="One step gives the exact model.")
    smoothing: float = Field(
        1.0, ge=1e-6, le=1e6, description="The pseudocount for each category or bin."
    )


@dataclass(frozen=True)
class NaiveBayes:
    """A fitted naive Bayes model. A missing value is evidence for neither class.

    The first axis of `means`, `variances` and `shares` is the class: legitimate, then fraud.
    """

    kind: ClassVar[str] = "bayes"

    category_counts: tuple[int, ...]
    """The number of categories of each feature; zero for a numeric feature."""
    limits: Doubles
    """The clipping limit of each numeric feature."""
    means: Doubles
    variances: Doubles
    """Like `means`, it has a column for each numeric feature."""
    shares: Doubles
    """The probability of each category of each categorical feature, in feature order."""
    prior: Doubles
    """The prior log-odds of fraud, as an array of one element."""

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Validate untrusted `arrays` against `features` and return the model."""
        category_counts = tuple(feature.categories for feature in features)
        moment_shapes = dict.fromkeys(["means", "variances"], (2, category_counts.count(0)))
        other_shapes = {
            "limits": (category_counts.count(0),),
            "shares": (2, sum(category_counts)),
            "prior": (1,),
        }
        require_arrays(arrays, moment_shapes | other_shapes)
        model = cls(category_counts, **arrays)
        require_valid((model.variances >= _MIN_VARIANCE).all(), "variances")
        require_valid((model.shares > 0).all() and (model.limits > 0).all(), "numbers")
        return model

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores."""
        return {name: value for name, value in vars(self).items() if name != "category_counts"}

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the prior."""
        return replace(self, prior=self.prior + log_odds)

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        log_odds = np.full(values.shape[1], self.prior[0])
        numeric_index = 0
        offset = 0
        for column, category_count in zip(values, self.category_counts, strict=True):
            if category_count:
                legitimate, fraud = np.log(self.shares[:, offset : offset + category_count])
                # A missing value gets the code `category_count`, whose log-ratio is zero.
                codes = np.fmin(column, category_count).astype(np.intp)
                log_odds += np.append(fraud - legitimate, 0)[codes]
                offset += category_count
            else:
                limit = self.limits[numeric_index]
                variances = self.variances[:, numeric_index, None]
                deviations = np.clip(column, -limit, limit) - self.means[:, numeric_index, None]
                legitimate, fraud = deviations * deviations / variances + np.log(variances)
                log_odds += np.nan_to_num(legitimate - fraud) / 2
                numeric_index += 1
        return sigmoid(log_odds)


def compute_statistics(rows: Rows, limits: Doubles) -> Doubles:
    """Return the sufficient statistics of `rows`, to each of which a row adds at most one.

    For each class they are its size, three moments of each numeric feature divided by its element
    of `limits`, and the count of each category.
    """
    sums: list[float] = []
    for in_class in (~rows.labels, rows.labels):
        moments = []
        counts = []
        remaining_limits = iter(limits)
        for column, feature in zip(rows.values, rows.features, strict=True):
            present = column[in_class & ~np.isnan(column)]
            if feature.categories:
                codes = present.astype(np.intp)
                counts += np.bincount(codes, minlength=feature.categories).tolist()
            else:
                scaled = np.clip(present.astype(np.float64) / next(remaining_limits), -1, 1)
                moments += [len(scaled), scaled.sum(), scaled @ scaled]
        sums += [int(in_class.sum()), *moments, *counts]
    return np.array(sums, np.float64)


class _BayesLearner:
    """A `Learner` whose vector is the sufficient statistics per row, so its average is exact."""

    def __init__(
        self, rows: Rows, params: BayesParams, federation: Federation, start: NaiveBayes | None
    ) -> None:
        self._rows = rows
        self._params = params
        self._noise = federation.noise
        self._row_count, self._fraud_count = count_classes(rows, federation)
        self._category_counts = tuple(feature.categories for feature in rows.features)
        is_numeric = np.equal(self._category_counts, 0)
        self._limits = compute_clip_limits(rows.values, self._row_count, federation)[is_numeric]
        self._bin_groups = _group_bin_features(
            [feature.name for feature in rows.features if not feature.categories]
        )
        self.weight = len(rows.labels)
        self.initial = np.zeros(2 * (1 + 3 * len(self._limits) + sum(self._category_counts)))
        bounds = np.ones(self.initial.shape).reshape(2, -1)
        is_sent = np.ones(bounds.shape, np.bool_)
        if federation.noise:
            # A bin's other two moments repeat counts, and would average their noise away.
            bin_offsets = 1 + 3 * np.array([*chain(*self._bin_groups)], np.intp)
            is_sent[:, bin_offsets] = is_sent[:, bin_offsets + 2] = False
            bounds[:, bin_offsets + 1] = _COUNT_NOISE_FACTOR
            bounds[:, 1 + 3 * len(self._limits) :] = _COUNT_NOISE_FACTOR
        self.row_bound = bounds.ravel()
        self._is_sent = is_sent.ravel()

    def improve(self, vector: Doubles, step: int) -> Doubles:
        return compute_statistics(self._rows, self._limits) * self._is_sent / self.weight

    def predictor(self, vector: Doubles) -> NaiveBayes:
        sums = vector.reshape(2, -1) * self._row_count
        limits = self._limits
        class_sizes, moments, counts = np.split(sums, [1, 1 + 3 * len(limits)], axis=1)
        present_counts = np.maximum(moments[:, 0::3], 1)
        means = np.clip(moments[:, 1::3] / present_counts, -1, 1)
        # The noise level is a floor on the variance: a smaller estimate is meaningless, and would
        # let its feature dominate the score.
        variances = np.maximum(
            moments[:, 2::3] / present_counts - means * means, self._noise / present_counts
        )
        means = means * limits
        variances = variances * limits * limits + _MIN_VARIANCE
        for indices in self._bin_groups:
            # Two Gaussians of variance one, centred at -w / 2 and w / 2, give the log-odds w * x.
            # That is the categorical model for a one-hot bin x.
            legitimate_shares, fraud_shares = self._smooth_counts(
                moments[:, 1::3][:, indices] * limits[indices]
            )
            half_log_ratio = log(fraud_shares / legitimate_shares) / 2
            means[:, indices] = [-half_log_ratio, half_log_ratio]
            variances[:, indices] = 1
        parts = np.split(counts, np.cumsum(self._category_counts), axis=1)
        shares = np.hstack([self._smooth_counts(part) for part in parts])
        legitimate, frauds = np.maximum(class_sizes[:, 0], 1)
        fraud_weight = self._params.get_fraud_weight(self._row_count, self._fraud_count)
        return NaiveBayes(
            self._category_counts,
            limits,
            means,
            variances,
            shares,
            np.array([log_odds_of(fraud_weight * frauds / legitimate)]),
        )

    def _smooth_counts(self, counts: Doubles) -> Doubles:
        """Turn noisy `counts`, one row for each class, into smoothed probabilities."""
        smoothed = (
            np.maximum(counts, 0) + self._params.smoothing + self._noise * _COUNT_NOISE_FACTOR
        )
        shares: Doubles = smoothed / smoothed.cumsum(axis=1)[:, -1:]
        return shares


def _group_bin_features(names: list[str]) -> list[list[int]]:
    """Return the indices in `names` of the one-hot bins of each binned feature."""
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if match := _BIN_FEATURE_NAME.fullmatch(name):
            indices.setdefault(match[1], []).append(index)
    return list(indices.values())


_AVERAGED = Averaged(_BayesLearner)

_ENCODINGS = Encodings(numbers="bins", scale="log", cycles="bins")

NAIVE_BAYES = Family(BayesParams, partial(fit_by_averaging, _AVERAGED), _ENCODINGS, _AVERAGED)
