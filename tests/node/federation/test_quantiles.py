import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedledger_node.federation.quantiles import FINE_COUNT, estimate_distributions
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.deterministic_random import count_pooled_rows
from tests.support.banks import run_banks

BIN_COUNT = 32


def estimate_across_banks(values, bank_count, noise_multiplier=0.0):
    def program(column, federation):
        return estimate_distributions([column], federation, BIN_COUNT)[0]

    columns = [values[bank::bank_count].astype(np.float32) for bank in range(bank_count)]
    return run_banks(program, columns, noise_multiplier)[0]


@settings(max_examples=40)
@given(arrays(np.float32, st.integers(0, 200), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_edges_ascend_independently_of_bank_count_and_bounds_cover_all_values(values):
    pooled = estimate_across_banks(values, 1)
    edges = pooled.compute_bin_edges(BIN_COUNT)
    assert np.array_equal(edges, estimate_across_banks(values, 3).compute_bin_edges(BIN_COUNT))
    assert len(edges) < BIN_COUNT and (np.diff(edges) > 0).all()
    low, high = pooled.get_bounds()
    assert ((low <= values) & (values <= high)).all()


@pytest.mark.parametrize("noise_multiplier", [0.0, 1.0])
@pytest.mark.parametrize("mean, deviation", [(0, 1), (-5e4, 1e4), (42, 0.2), (1e-6, 1e-6)])
def test_quantiles_approximate_pooled_quantiles(mean, deviation, noise_multiplier):
    values = np.random.default_rng(0).normal(mean, deviation, 5000)
    levels = [0.1, 0.5, 0.9]
    quantiles = estimate_across_banks(values, 5, noise_multiplier).compute_quantiles(levels)
    assert [(values < quantile).mean() for quantile in quantiles] == pytest.approx(levels, abs=0.04)


def test_no_edge_equals_a_row_value():
    values = np.random.default_rng(1).lognormal(3, 1, 300).astype(np.float32)
    edges = estimate_across_banks(values, 3).compute_bin_edges(BIN_COUNT)
    assert len(edges) > 20 and not np.isin(edges, values).any()


@pytest.mark.parametrize("rare_value", [-1.0, 1.0])
def test_rare_value_and_common_value_get_separate_bins(rare_value):
    values = np.where(np.arange(20_000) < 30, rare_value, 0.0)
    edges = estimate_across_banks(values, 5, noise_multiplier=1.0).compute_bin_edges(BIN_COUNT)
    assert np.searchsorted(edges, rare_value, "right") != np.searchsorted(edges, 0, "right")


def test_labels_give_half_of_the_edges_to_the_fraud_class():
    rng = np.random.default_rng(2)
    labels = np.arange(50_000) < 500
    values = (rng.normal(size=len(labels)) + 10 * labels).astype(np.float32)
    edges = estimate_distributions([values], Alone(), 64, labels)[0].compute_bin_edges(64)
    assert (edges > 5).mean() == pytest.approx(0.5, abs=0.1)


def test_feature_with_only_missing_values_has_zero_quantiles():
    (distribution,) = estimate_distributions([np.full(20, np.nan, np.float32)], Alone())
    assert distribution.has_missing
    assert distribution.compute_quantiles([0.1, 0.5]).tolist() == [0, 0]


def estimate_with_noise(columns, labels=None):
    """Return five banks' distributions, and the sensitivity of each sum."""

    def program(bank, federation):
        sensitivities = []
        compute_sum = federation.sum

        def record_sum(values, sensitivity):
            sensitivities.append(sensitivity)
            return compute_sum(values, sensitivity)

        federation.sum = record_sum
        bank_labels = None if labels is None else labels[bank::5]
        bank_columns = np.float32(columns)[:, bank::5]
        return estimate_distributions(bank_columns, federation, 64, bank_labels), sensitivities

    return run_banks(program, list(range(5)), 1.0)[0]


@pytest.mark.parametrize(("column_count", "expected"), [(2, 16), (128, 32)])
def test_search_takes_eight_sums_with_noise_that_grows_with_width(column_count, expected):
    _, sensitivities = estimate_with_noise(np.ones((column_count, 2000)))
    assert [sensitivity.low for sensitivity in sensitivities] == [expected] * 8


def test_small_table_gets_usable_edges_and_missing_flags():
    rng = np.random.default_rng(3)
    labels = np.arange(600) < 30
    amounts = rng.lognormal(3, 1, 600) * np.where(labels, 30, 1)
    columns = [amounts, rng.normal(size=600), np.where(labels, np.nan, rng.integers(0, 24, 600))]
    distributions, _ = estimate_with_noise(columns, labels)
    assert [distribution.has_missing for distribution in distributions] == [False, False, True]
    edges = [distribution.compute_bin_edges(64) for distribution in distributions]
    for column, column_edges in zip(columns, edges, strict=True):
        assert np.bincount(np.searchsorted(column_edges, column, "right")).max() < 0.2 * 600
    assert (edges[0] > np.quantile(amounts[~labels], 0.99)).any()


def test_extreme_rows_do_not_move_noisy_bounds():
    values = np.random.default_rng(4).normal(size=5000)
    values[:8] = 1e6
    low, high = estimate_across_banks(values, 5, noise_multiplier=1.0).get_bounds()
    assert -32 <= low <= -2 and 2 <= high <= 32


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38, 3e38, 1e-40])
def test_degenerate_column_gets_finite_edges_under_noise(value):
    edges = estimate_across_banks(np.full(1000, value), 3, 1.0).compute_bin_edges(BIN_COUNT)
    assert np.isfinite(edges).all() and (np.diff(edges) > 0).all()


@pytest.mark.parametrize(("distinct_count", "copies"), [(300, 1), (2000, 50)])
def test_noise_on_hash_buckets_spares_class_counts_and_copies(distinct_count, copies):
    row_hashes = np.random.default_rng(5).integers(0, 2**32, distinct_count, np.uint32)
    labels = np.arange(distinct_count) < 30

    def program(bank, federation):
        repeated = (np.repeat(values[bank::3], copies) for values in (row_hashes, labels))
        return count_pooled_rows(*repeated, federation)

    row_count, fraud_count, estimate = run_banks(program, [0, 1, 2], 1.0)[0]
    assert abs(row_count - distinct_count * copies) < FINE_COUNT.low / 3
    assert abs(fraud_count - 30 * copies) < FINE_COUNT.low / 3
    assert estimate == pytest.approx(copies, rel=0.3)
