"""Metrics over all banks' holdout rows with 95% intervals, from noisy sums at the end of a round.

An interval covers the value that exact, unweighted sums would give for the same rows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedledger_node.evaluation.budget import RowMetadata
from fedledger_node.evaluation.joint_statistics import (
    BASELINE_METRICS,
    GAIN_METRICS,
    GLOBAL_METRICS,
    NOISE_SCALES,
    SENSITIVITIES,
    Ratio,
    compute_statistics,
)
from fedledger_node.federation.keys import MAX_WEIGHT_DEVIATION
from fedledger_node.federation.seam import Federation, Sensitivity
from fedledger_node.schemas.evaluations import Estimate, Gain, JointEvaluation, JointPerformance
from fedledger_node.statistics.arrays import Doubles

MAX_GAIN_MARGIN = 0.03
MAX_METRIC_MARGIN = 0.15
"""A gain or a metric is omitted if half of its 95% interval is wider than this."""

_NORMAL_QUANTILE = 1.96
_FIXED_POINT_UNIT = 1 << 16
_BANK_WEIGHT_DEVIATION = MAX_WEIGHT_DEVIATION / math.sqrt(3)
"""With `blur`, a sum multiplies each bank's vector by a secret, uniformly distributed weight."""
_RESIDUAL_NOISE_FACTOR = 3.0
"""A residual only sets an interval's width, so it gets this multiple of its numerator's noise."""
_MIN_DENOMINATOR_DEVIATIONS = 4
"""A ratio is far from normally distributed if its denominator is closer to zero than this."""


class _Measurement(NamedTuple):
    """A value with half the width of its 95% interval, which is infinite if it is unknown."""

    value: float
    margin: float

    def round_to_margin(self) -> _Measurement:
        """Drop the digits that the margin makes meaningless, and widen it to cover the change."""
        digits = 3 if self.margin < 0.035 else 2
        value = round(self.value, digits) + 0.0  # The addition turns -0.0 into 0.0.
        margin = self.margin + abs(value - self.value)
        return _Measurement(value, math.ceil(margin * 10**digits) / 10**digits)


def evaluate_jointly(
    round_id: int,
    rows: RowMetadata,
    global_scores: Doubles,
    baseline_scores: Doubles | None,
    alerts_per_day: int,
    federation: Federation,
) -> JointEvaluation:
    """Sum this bank's statistics with the other banks', and compute metrics from the totals.

    Args:
        round_id: The round that trained the global model.
        rows: The metadata of this bank's holdout rows.
        global_scores: The global model's scores of those rows.
        baseline_scores: Their scores under the model that the bank trained alone. It is None if
            and only if `federation` provides differential privacy.
        alerts_per_day: The bank's alert budget.
        federation: The secure sum, which every bank on the roster calls at the same time.

    Returns:
        The metrics that the noise permits, and the reason if any is omitted.
    """
    is_private = baseline_scores is None
    scales = SENSITIVITIES if is_private else NOISE_SCALES
    statistics = compute_statistics(rows, global_scores, baseline_scores, alerts_per_day)
    totals = _sum_scaled(federation, statistics, scales)
    ratios = list(GLOBAL_METRICS.values())
    weight_errors: dict[Ratio, float] = {}
    if not is_private:
        ratios += [*BASELINE_METRICS.values(), *GAIN_METRICS.values()]
        if federation.noise:
            weight_errors = _estimate_weight_errors(federation, ratios, statistics, totals)
    deviations = {name: federation.noise * scale for name, scale in scales.items()}
    measurements = {
        ratio: _measure_ratio(ratio, totals, deviations, weight_errors.get(ratio, 0.0))
        for ratio in ratios
    }

    fraud_count = _round_count(totals["frauds"], federation.noise)
    together = _build_performance(GLOBAL_METRICS, measurements)
    gain = None if is_private else _build_gain(measurements)
    return JointEvaluation(
        round=round_id,
        banks=federation.bank_count,
        rows=_round_count(totals["frauds"] + totals["legitimate"], federation.noise),
        frauds=fraud_count,
        noise=float(f"{federation.noise:.3g}"),
        together=together,
        # Without a gain there are no baseline metrics either, or a reader would subtract them.
        alone=_build_performance(BASELINE_METRICS, measurements) if gain else None,
        gain=gain,
        reason=_explain_omissions(together, gain, fraud_count, is_private=is_private),
    )


def _sum_scaled[Key](
    federation: Federation, values: Mapping[Key, float], scales: Mapping[Key, float]
) -> dict[Key, float]:
    """Return the total of each of `values`, with noise of `federation.noise` times its scale."""
    steps = np.array(list(scales.values())) / _FIXED_POINT_UNIT
    vector = np.rint(np.array([values[key] for key in scales]) / steps).astype(np.int64)
    totals = federation.sum(vector, Sensitivity(_FIXED_POINT_UNIT + 1))  # Rounding can add 1.
    return dict(zip(scales, (totals * steps).tolist(), strict=True))


def _compute_quotient(ratio: Ratio, totals: Mapping[str, float]) -> float:
    """Return the value of `ratio` without its offset. Every exact quotient is within ±1."""
    quotient = ratio.get_numerator(totals) / max(totals[ratio.denominator], 1)
    return min(max(quotient, -1.0), 1.0)


def _compute_numerator_deviation(ratio: Ratio, deviations: Mapping[str, float]) -> float:
    names = filter(None, [ratio.numerator, ratio.subtrahend])
    return math.sqrt(sum(deviations[name] * deviations[name] for name in names))


def _estimate_weight_errors(
    federation: Federation,
    ratios: list[Ratio],
    statistics: Mapping[str, float],
    totals: Mapping[str, float],
) -> dict[Ratio, float]:
    """Return a bound on the standard deviation that the banks' weights add to each numerator.

    The error is the sum of `(weight - 1) * residual` over the banks, where a residual is a bank's
    numerator minus what the common quotient predicts for it. The residuals add up to about zero,
    so their L2 norm is at most their L1 norm divided by the root of 2. One more sum gives the L1
    norm, which one row changes no more than it changes a residual.
    """
    residuals = {
        ratio: abs(
            ratio.get_numerator(statistics)
            - _compute_quotient(ratio, totals) * statistics[ratio.denominator]
        )
        for ratio in ratios
    }
    scales = {
        ratio: _RESIDUAL_NOISE_FACTOR * _compute_numerator_deviation(ratio, NOISE_SCALES)
        for ratio in ratios
    }
    errors = {}
    for ratio, total in _sum_scaled(federation, residuals, scales).items():
        # The noise may have lowered the total, so its deviation is added in quadrature.
        l1_norm = math.hypot(max(total, 0), federation.noise * scales[ratio])
        errors[ratio] = _BANK_WEIGHT_DEVIATION * l1_norm / math.sqrt(2)
    return errors


def _measure_ratio(
    ratio: Ratio, totals: Mapping[str, float], deviations: Mapping[str, float], weight_error: float
) -> _Measurement:
    """Return the value of `ratio`, with a margin by the delta method."""
    denominator = totals[ratio.denominator]
    if denominator <= _MIN_DENOMINATOR_DEVIATIONS * deviations[ratio.denominator]:
        return _Measurement(0.0, math.inf)
    quotient = _compute_quotient(ratio, totals)
    deviation = math.hypot(
        _compute_numerator_deviation(ratio, deviations),
        quotient * deviations[ratio.denominator],
        weight_error,
    )
    return _Measurement(ratio.offset + quotient, _NORMAL_QUANTILE * deviation / denominator)


def _build_performance(
    ratios: Mapping[str, Ratio], measurements: Mapping[Ratio, _Measurement]
) -> JointPerformance:
    values: dict[str, float | None] = dict.fromkeys(ratios)
    margins = {}
    for name, ratio in ratios.items():
        if measurements[ratio].margin <= MAX_METRIC_MARGIN:
            value, margins[name] = measurements[ratio].round_to_margin()
            values[name] = min(max(value, 0.0), 1.0)
    return JointPerformance.model_validate(values | {"margins": margins})


def _build_gain(measurements: Mapping[Ratio, _Measurement]) -> Gain | None:
    estimates = {}
    for name, ratio in GAIN_METRICS.items():
        if measurements[ratio].margin > MAX_GAIN_MARGIN:
            return None
        value, margin = measurements[ratio].round_to_margin()
        low, high = round(value - margin, 3), round(value + margin, 3)
        estimates[name] = Estimate(value=value, low=low, high=high)
    return Gain(**estimates)


def _round_count(count: float, noise: float) -> int:
    """Round `count` to an integer or, if it has `noise`, to tens and two significant digits."""
    exact = max(round(count), 0)
    return round(exact, min(2 - len(str(exact)), -1)) if noise else exact


def _explain_omissions(
    together: JointPerformance, gain: Gain | None, fraud_count: int, *, is_private: bool
) -> str | None:
    sentences = []
    if is_private:
        sentences.append(
            "There is no gain under differential privacy, because one training row can change "
            "all scores of a bank's own model."
        )
    elif gain is None:
        sentences.append(
            f"There is no gain, because its 95% interval would be wider than ±{MAX_GAIN_MARGIN}."
        )
    if omitted := [name for name in GLOBAL_METRICS if name not in together.margins]:
        sentences.append(
            f"The 95% interval would be wider than ±{MAX_METRIC_MARGIN} for: {', '.join(omitted)}."
        )
    if omitted or not (gain or is_private):
        sentences.append(
            f"The noise that hides single rows is too large for about {fraud_count:,} holdout "
            "frauds. Test on more rows, or use each bank's own evaluation."
        )
    return " ".join(sentences) or None
