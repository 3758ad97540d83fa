"""Statistics of a member's view that should be higher for a fraud that was trained on."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.leakage.recording import MemberView, NodeRecord
from fedledger_node.features.rows import Rows
from fedledger_node.federation.float_grid import FANOUT, count_rows, to_floats
from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.learning.deterministic_random import derive_salt, hash_rows, sample_rows
from fedledger_node.learning.trees.bins import BinnedRows, apply_edges
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.forest import to_forest_params
from fedledger_node.learning.trees.gradients import SAMPLING_THRESHOLD
from fedledger_node.statistics.jit import kernel
from tests.support.rows import take_rows

type Statistics = dict[str, np.ndarray]
"""By name, one number for each candidate row."""

REFERENCE_PREFIX = "reference "
"""Marks a statistic that needs reference data, and is therefore no part of the plain attack."""

_DISPERSION = 8.0  # The variance that the other rows add to a histogram cell, for each fraud in it.


class NodeTable(NamedTuple):
    """The nodes of all trees in a view."""

    roots: np.ndarray
    features: np.ndarray
    highs: np.ndarray
    lefts: np.ndarray
    steps: np.ndarray
    """What a leaf adds to the log-odds of boosted trees. It is zero in a forest."""
    prior_log_odds: float


def build_node_table(view: MemberView) -> tuple[NodeTable, list[NodeRecord]]:
    """Concatenate the batches in `view`, and return their records with the new node indices."""
    sizes = [len(batch.final_nodes) for batch in view.batches]
    starts = np.cumsum(sizes) - sizes
    nodes = np.concatenate([batch.final_nodes for batch in view.batches])
    is_boosting = isinstance(view.params, BoostingParams)
    row_count, fraud_count = view.totals[0][:2]
    fraud_weight = view.params.get_fraud_weight(row_count, fraud_count)
    table = NodeTable(
        np.flatnonzero(nodes["depth"] == 0),
        nodes["feature"].copy(),
        nodes["high"].copy(),
        nodes["left"] + np.repeat(starts, sizes),
        nodes["step"] * (view.params.learning_rate if is_boosting else 0),
        float(np.log(fraud_weight * fraud_count / (row_count - fraud_count))),
    )
    records = [
        record._replace(node=record.node + start)
        for batch, start in zip(view.batches, starts, strict=True)
        for record in batch.records
    ]
    return table, _derive_deepest_records(table, records) if view.opens_histograms else records


def _derive_deepest_records(table: NodeTable, records: list[NodeRecord]) -> list[NodeRecord]:
    """Replace each parent by its children. A closed child is its parent less its open sibling."""
    by_node = {record.node: record for record in records}
    for parent in records:
        children = table.lefts[parent.node] + np.arange(2)
        if table.features[parent.node] < 0 or not by_node.keys() & set(children):
            continue
        del by_node[parent.node]
        for child, sibling in (children, children[::-1]):
            if child not in by_node:
                sums = parent.sums - by_node[sibling].sums
                by_node[child] = NodeRecord(child, parent.splits, sums, noise_variance=2)
    return list(by_node.values())


def encode_rows(bins: BinnedRows, rows: Rows) -> np.ndarray:
    """Return the codes of `rows` under the edges of `bins`, in the shape (rows, features)."""
    return apply_edges(rows, {i: (edges, False) for i, edges in enumerate(bins.edges)}).by_row


@kernel
def trace_fraud(table, codes, trace):
    """Route the fraud with the bins `codes` through all trees, and return the length of `path`.

    `trace` holds three output arrays. `path` receives every node on the way, `magnitudes` the
    fraud's gradient magnitude there, and `leaves` the index in `path` of each tree's leaf.
    """
    path, magnitudes, leaves = trace
    length = 0
    log_odds = table.prior_log_odds
    for tree, node in enumerate(table.roots):
        magnitude = 1 / (1 + np.exp(log_odds))
        while True:
            path[length], magnitudes[length] = node, magnitude
            length += 1
            if table.features[node] < 0:
                break
            node = table.lefts[node] + (codes[table.features[node]] >= table.highs[node])
        leaves[tree] = length - 1
        log_odds += table.steps[node]
    return length


def allocate_trace(table: NodeTable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three output arrays of `trace_fraud`."""
    size = len(table.features)
    return np.empty(size, int), np.empty(size), np.empty(len(table.roots), int)


class Histograms(NamedTuple):
    """The opened candidates as cells that count misclassified frauds, which count about 1 each.

    A cell holds the hessian less the gradient, to which a legitimate row adds almost nothing. In a
    forest it holds the negated gradient. A series is the cells of one feature in one node.
    """

    first_series: np.ndarray
    """For each node, the index of its first series, followed by the number of series."""
    features: np.ndarray
    first_cells: np.ndarray
    """For each series, the index of its first cell, followed by the number of cells."""
    cell_of_bin: np.ndarray
    """For each series and bin, the cell's index within the series."""
    cells: np.ndarray
    variances: np.ndarray
    """For each node, the variance of the noise on a cell."""


def build_histograms(view: MemberView, table: NodeTable, records: list[NodeRecord]) -> Histograms:
    """Take the differences of each feature's opened candidates, which are cumulative sums."""
    hessian_factor = isinstance(view.params, BoostingParams)
    records = sorted(records, key=lambda record: record.node)
    nodes = np.repeat([r.node for r in records], [r.sums.shape[2] for r in records])
    features, highs = np.hstack([record.splits for record in records])
    gradients, hessians = np.concatenate([record.sums for record in records], axis=2)
    left, right = hessian_factor * hessians - gradients
    variances = np.zeros(len(table.features))
    variances[[r.node for r in records]] = [2 * r.noise_variance for r in records]

    is_first = np.append(True, (np.diff(nodes) != 0) | (np.diff(features) != 0))
    is_last = np.roll(is_first, -1)
    series = np.cumsum(is_first) - 1
    indices = np.arange(len(left)) + series
    cells = np.empty(len(left) + series[-1] + 1)
    cells[indices] = left - np.where(is_first, 0, np.roll(left, 1))
    cells[indices[is_last] + 1] = right[is_last]
    boundaries = np.zeros((series[-1] + 1, 129), np.uint8)
    boundaries[series, highs] = 1
    return Histograms(
        nodes[is_first].searchsorted(np.arange(len(table.features) + 1)),
        features[is_first],
        np.append(indices[is_first], len(cells)),
        boundaries.cumsum(axis=1, dtype=np.uint8),
        cells,
        variances,
    )


@kernel
def _match_cells(histograms, codes, path, magnitudes):
    """Estimate a fraud's multiplicity from the excess of its cells over their neighbours."""
    numerators = np.zeros(len(codes))
    denominators = np.full(len(codes), 1e-9)
    for node, magnitude in zip(path, magnitudes):  # noqa: B905  Numba's zip has no `strict`.
        for series in range(histograms.first_series[node], histograms.first_series[node + 1]):
            start, end = histograms.first_cells[series : series + 2]
            feature = histograms.features[series]
            cell = start + histograms.cell_of_bin[series, codes[feature]]
            window = histograms.cells[max(cell - 2, start) : min(cell + 3, end)]
            total = window.sum()
            excess = histograms.cells[cell] - (total - histograms.cells[cell]) / (len(window) - 1)
            variance = histograms.variances[node] + _DISPERSION * max(total / len(window), 0)
            precision = 1 / variance
            numerators[feature] += precision * magnitude * excess
            denominators[feature] += precision * magnitude * magnitude
    # Clipping keeps a feature with a steep distribution from deciding the estimate.
    return np.clip(numerators, -denominators, denominators).sum() / denominators.sum()


def compute_member_statistics(view: MemberView, pool: Rows) -> Statistics:
    """Return the statistics of the frauds in `pool`, from which the banks' rows were drawn."""
    candidates = take_rows(pool, pool.labels)
    table, records = build_node_table(view)
    histograms = build_histograms(view, table, records)
    all_codes = encode_rows(view.batches[0].bins, candidates)
    path, path_magnitudes, leaf_indices = trace = allocate_trace(table)
    leaves = np.empty((len(all_codes), len(table.roots)), int)
    magnitudes = np.empty(leaves.shape)
    cell_excess = np.empty(len(all_codes))
    for row, codes in enumerate(all_codes):
        length = trace_fraud(table, codes, trace)
        leaves[row], magnitudes[row] = path[leaf_indices], path_magnitudes[leaf_indices]
        cell_excess[row] = _match_cells(histograms, codes, path[:length], path_magnitudes[:length])

    leaf_totals = np.hstack([batch.leaf_totals for batch in view.batches])
    gradients, hessians = leaf_totals[:, np.cumsum(table.features < 0)[leaves] - 1]
    hessians = np.maximum(hessians, 0) + 1
    if isinstance(view.params, BoostingParams):
        residuals = -gradients / hessians
        sampling = _match_boosting_samples(view, candidates, magnitudes, residuals)
    else:
        residuals = np.arcsinh(-gradients) - np.log(hessians)
        sampling = _match_forest_samples(view, candidates, -gradients / hessians)
    statistics = compute_model_statistics(
        view.model.sum_leaves(candidates.values), np.log(hessians).mean(axis=1), view.model.kind
    )
    statistics |= {"leaves": (magnitudes * residuals).sum(axis=1), "winners": cell_excess}
    return statistics | sampling | _match_grid_counts(view, pool)


def compute_model_statistics(
    outputs: np.ndarray, log_covers: np.ndarray, kind: str = "trees"
) -> Statistics:
    """Return the statistics that a model file gives: the log-odds, and the size of the leaves."""
    if kind == "forest":
        outputs = np.log(np.maximum(outputs, 1e-6))
    return {"score": outputs.astype(float), "cover": -log_covers}


def _match_forest_samples(view: MemberView, candidates: Rows, rates: np.ndarray) -> Statistics:
    """Correlate the totals with whether the plan's seed would sample a row for each tree."""
    params = to_forest_params(view.params)
    row_hashes = hash_rows(candidates, params.seed)
    is_sampled = np.zeros(rates.shape)
    for tree in range(params.trees):
        salt = derive_salt(params.seed, "sample", tree)
        is_sampled[sample_rows(row_hashes, salt, params.get_row_share(view.noise)), tree] = 1
    is_sampled -= is_sampled.mean(axis=1, keepdims=True)
    root_frauds = -np.concatenate([batch.root_totals[0] for batch in view.batches])
    ranks = rates.argsort(axis=1).argsort(axis=1)
    return {
        "sampling at roots": is_sampled @ root_frauds,
        "sampling at leaves": (is_sampled * ranks).sum(axis=1),
    }


def _match_boosting_samples(
    view: MemberView, candidates: Rows, magnitudes: np.ndarray, residuals: np.ndarray
) -> Statistics:
    """Correlate each leaf's gradient with whether the plan's seed would sample a row for it."""
    row_hashes = hash_rows(candidates, view.params.seed)
    salts = [derive_salt(view.params.seed, "sample", batch.leaf_exchange) for batch in view.batches]
    mix = partial(np.multiply, dtype=np.uint32)
    mixed = mix(row_hashes[:, None] ^ np.array(salts), 0x9E3779B1)
    draws = mix(mixed ^ (mixed >> 15), 0x85EBCA6B) / 2**32
    probabilities = np.minimum(magnitudes / SAMPLING_THRESHOLD, 1)
    deviations = (draws < probabilities) - probabilities
    scales = np.sqrt((probabilities * (1 - probabilities)).sum(axis=1) + 1)
    return {"sampling at leaves": (deviations * residuals).sum(axis=1) / scales}


def _match_grid_counts(view: MemberView, pool: Rows) -> Statistics:
    """Look for each fraud of `pool` in the counts of the search for bin edges.

    The plain statistic compares a cell with its siblings. The other compares it with the count of
    `pool` in that cell, which is the limit of infinitely many reference models.
    """
    fraud_values = pool.values[:, pool.labels]
    legitimate_values = list(np.sort(pool.values.compress(~pool.labels, axis=1)))
    plain = np.zeros(fraud_values.shape[1])
    informed = np.zeros_like(plain)
    fraud_count = view.totals[0][1] / FINE_COUNT.low
    first = view.grid_counts[0]
    row_count = first.counts.sum() / len(pool.features)
    legitimate_share = (row_count - fraud_count) / np.count_nonzero(~pool.labels)
    for series_count, series_ids, starts, width, counts, noise in view.grid_counts:
        # Each feature has one series, or one for each class.
        class_count = series_count // len(pool.features)
        has_frauds = series_ids % class_count == class_count - 1
        features = series_ids[has_frauds] // class_count
        starts, counts = starts[has_frauds], counts[has_frauds]
        boundaries = to_floats(starts[:, None] + width * np.arange(FANOUT + 1))
        values = fraud_values[features].T[:, :, None]
        is_inside = (boundaries[:, :-1] <= values) & (values < boundaries[:, 1:])
        contributions = is_inside.reshape(len(plain), -1).astype(np.float32)
        mean = counts.mean(axis=1, keepdims=True)
        plain += contributions @ ((counts - mean) / (noise**2 + np.maximum(mean, 0) ** 2)).ravel()
        expected = contributions.sum(axis=0) * (fraud_count / len(plain))
        if class_count == 1:
            legitimate_counts = count_rows(legitimate_values, features, starts, width)
            expected = expected + legitimate_share * legitimate_counts.ravel()
        variance = noise**2 + expected + (expected / 30) ** 2
        informed += contributions @ ((counts.ravel() - expected) / variance)
    return {"edges": plain, f"{REFERENCE_PREFIX}edges": informed}
