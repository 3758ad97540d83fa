"""Rebuilding unknown frauds from the opened candidates, by greedy weighted least squares.

An estimate is one bin for each feature. The trees give its path and gradient, and therefore its
contribution to every opened cell. The estimates should together explain the cells.
"""

from operator import itemgetter

import numpy as np

from benchmarks.leakage.recording import MemberView
from benchmarks.leakage.statistics import (
    allocate_trace,
    build_histograms,
    build_node_table,
    encode_rows,
    trace_fraud,
)
from fedledger_node.features.rows import Rows
from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.statistics.jit import kernel

MIN_MATCHED_FEATURES = 15
_SWEEP_COUNT = 10
_DROP_PROBABILITY = 0.1
_MIN_MAGNITUDE = 0.03  # A smaller gradient is ignored, to save time.
_MIN_RELATIVE_WEIGHT = 0.1  # A node with less of the path's largest weight proposes no bins.


@kernel
def _update_fit(fit, codes, sign):
    """Return how much the fraud `codes` lowers the squared error, and add it `sign` times."""
    table, histograms, precisions, hessian_factor, trace = fit
    path, magnitudes, _ = trace
    gain = 0.0
    for i in range(trace_fraud(table, codes, trace)):
        node = path[i]
        if magnitudes[i] < _MIN_MAGNITUDE:
            continue
        amplitude = magnitudes[i] * (1 + hessian_factor * (1 - magnitudes[i]))
        for series in range(histograms.first_series[node], histograms.first_series[node + 1]):
            cell = histograms.cell_of_bin[series, codes[histograms.features[series]]]
            cell += histograms.first_cells[series]
            gain += precisions[node] * amplitude * (2 * histograms.cells[cell] - amplitude)
            histograms.cells[cell] -= sign * amplitude
    return gain


@kernel
def _improve_estimate(fit, bin_counts, codes):
    """Move each of `codes` to the bin with the highest residual, if that improves the fit."""
    table, histograms, precisions, _, trace = fit
    best_gain = _update_fit(fit, codes, 0)
    length = trace_fraud(table, codes, trace)
    path = trace[0][:length]
    weights = precisions[path] * trace[1][:length]
    residuals = np.zeros((len(codes), histograms.cell_of_bin.shape[1]))
    for i in np.flatnonzero(weights > _MIN_RELATIVE_WEIGHT * weights.max()):
        for series in range(histograms.first_series[path[i]], histograms.first_series[path[i] + 1]):
            cells = histograms.cells[histograms.first_cells[series] :]
            cell_of_bin = histograms.cell_of_bin[series]
            feature_residuals = residuals[histograms.features[series]]
            for code in range(len(cell_of_bin)):
                feature_residuals[code] += weights[i] * cells[cell_of_bin[code]]
    for feature in range(len(codes)):
        previous = codes[feature]
        codes[feature] = 1 + residuals[feature, 1 : bin_counts[feature] + 1].argmax()
        gain = _update_fit(fit, codes, 0) if codes[feature] != previous else -np.inf
        if gain > best_gain:
            best_gain = gain
        else:
            codes[feature] = previous
    return best_gain


def reconstruct_frauds(view: MemberView, own_rows: Rows, estimate_count: int) -> np.ndarray:
    """Return at most `estimate_count` estimates, searched from mixtures of the `own_rows`."""
    table, records = build_node_table(view)
    histograms = build_histograms(view, table, records)
    precisions = np.zeros(len(table.features))
    hessian_factor = float(isinstance(view.params, BoostingParams))
    fit = table, histograms, precisions, hessian_factor, allocate_trace(table)
    bin_counts = np.diff(view.batches[0].bins.offsets) - 1
    own_codes = encode_rows(view.batches[0].bins, own_rows)
    class_codes = own_codes[~own_rows.labels], own_codes[own_rows.labels]
    rng = np.random.default_rng(0)
    cell_counts = np.diff(histograms.first_cells[histograms.first_series])
    node_of_cell = np.repeat(np.arange(len(precisions)), cell_counts)

    def search_estimate() -> tuple[float, np.ndarray]:
        donors = rng.choice(class_codes[rng.random() < 0.6], 2)
        codes = np.where(rng.random(len(bin_counts)) < 0.5, *donors)
        _improve_estimate(fit, bin_counts, codes)
        return _improve_estimate(fit, bin_counts, codes), codes

    estimates: list[np.ndarray] = []
    for sweep in range(_SWEEP_COUNT):
        squares = np.bincount(node_of_cell, histograms.cells**2, len(precisions))
        excess = np.maximum(squares / np.maximum(cell_counts, 1) - histograms.variances, 0)
        precisions[:] = (cell_counts > 0) / (histograms.variances + 4 * excess + 1e-9)
        kept = []
        for codes in estimates:
            _update_fit(fit, codes, -1)
            # Dropping some estimates at random lets the search leave a local optimum.
            is_dropped = sweep < _SWEEP_COUNT - 2 and rng.random() < _DROP_PROBABILITY
            if not is_dropped and _improve_estimate(fit, bin_counts, codes) > 0:
                _update_fit(fit, codes, 1)
                kept.append(codes)
        estimates = kept
        for _ in range(min(estimate_count // 3, estimate_count - len(estimates))):
            gain, codes = max(search_estimate(), search_estimate(), key=itemgetter(0))
            if gain > 0:
                _update_fit(fit, codes, 1)
                estimates.append(codes)
    return np.array(estimates).reshape(-1, len(bin_counts))


def measure_reconstruction(view: MemberView, own_rows: Rows, frauds: Rows) -> np.ndarray:
    """Return, for each of the `frauds`, the most features on which one estimate has its bin."""
    estimates = reconstruct_frauds(view, own_rows, round(view.totals[0][1] / FINE_COUNT.low))
    is_equal = estimates[:, None] == encode_rows(view.batches[0].bins, frauds)
    return is_equal.sum(axis=2).max(axis=0, initial=0)
