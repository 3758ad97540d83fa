"""Fitting and applying the feature pipeline, alone and across banks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler

from fedledger_node.data.reading import read_table
from fedledger_node.data.splits import partition_table
from fedledger_node.features.fitting import DENSE_ENCODINGS, TREE_ENCODINGS, fit_pipeline
from fedledger_node.features.pipeline import Pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.features.training import sample_training_rows
from fedledger_node.federation.seam import Alone
from fedledger_registry.errors import InvalidInputError, NewerFormatError
from tests.support.banks import run_banks

COLUMNS = dict.fromkeys("abcde", "number") | {
    "t": "timestamp",
    "card": "identifier",
    "shop": "category",
}
HISTORY = {"step": "history", "name": "h", "by": ["card"], "of": "a"}


def make_task(*features, **overrides):
    fields = {"label": "y", "time": "t", "columns": COLUMNS, "features": features}
    return Task.model_validate(fields | overrides).with_key("7" * 64)


def make_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    base = rng.normal(size=row_count)
    return pl.DataFrame(
        {
            "t": pl.from_epoch(pl.Series(rng.integers(1_700_000_000, 1_703_000_000, row_count))),
            "card": rng.integers(0, 40, row_count),
            "shop": rng.choice([f"shop {i}" for i in range(12)], row_count),
            "a": 1 + rng.random(row_count) ** 4 * 900,
            "b": 50 + 3 * base,
            "c": base + rng.normal(size=row_count),
            "d": pl.Series(np.where(base > 1, np.nan, rng.random(row_count)), nan_to_null=True),
            "e": rng.integers(0, 4, row_count),
            "y": base + rng.normal(size=row_count) > 1.8,
        }
    )


ALL_FEATURES_TASK = make_task(
    *({"name": n, "scale": s} for n, s in zip("abc", ["log", "min_max", "rank"], strict=True)),
    {"name": "d", "impute": "mean"},
    {"name": "e", "encode": "bins"},
    *("shop", "hour", "km", "h_mean_7d", "noisy", "pc_1", "pc_2"),
    steps=[
        {"step": "time_part", "name": "hour", "of": "t", "part": "hour"},
        {"step": "distance", "name": "km", "of": ["b", "a"], "to": ["c", "e"]},
        {"step": "noise", "name": "noisy", "of": "a", "deviation": 1},
        {"step": "pca", "name": "pc", "of": ["a", "b", "c", "d"], "components": 2},
        HISTORY | {"statistics": ["mean"], "windows": ["7d"]},
    ],
)


def fit_federated(task, table, bank_count=1, defaults=TREE_ENCODINGS, noise_multiplier=0.0):
    parts = [prepare(task, part) for part in partition_table(table, bank_count, "card")]
    pipelines = run_banks(
        lambda prepared, federation: fit_pipeline(task, prepared, federation, defaults),
        parts,
        noise_multiplier,
    )
    assert len({json.dumps(pipeline.to_manifest()) for pipeline in pipelines}) == 1
    return pipelines[0]


def compute_matrix(task, table, *arguments, **options):
    return fit_federated(task, table, *arguments, **options).transform(prepare(task, table))


@pytest.mark.parametrize("defaults", [TREE_ENCODINGS, DENSE_ENCODINGS])
def test_pipeline_is_bit_identical_for_any_partitioning(defaults):
    table = make_table(2_000)
    pooled = fit_federated(ALL_FEATURES_TASK, table, 1, defaults)
    pooled_matrix = pooled.transform(prepare(ALL_FEATURES_TASK, table))
    for bank_count in (3, 5):
        assert (
            fit_federated(ALL_FEATURES_TASK, table.reverse(), bank_count, defaults).to_manifest()
            == pooled.to_manifest()
        )
    for part in partition_table(table.with_row_index(), 3, "card"):
        bank_matrix = pooled.transform(prepare(ALL_FEATURES_TASK, part))
        np.testing.assert_array_equal(bank_matrix, pooled_matrix[:, part["index"]])


def test_matrix_is_bit_identical_across_cpu_and_thread_count(tmp_path):
    make_table(2_000).write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "task.toml").write_text(ALL_FEATURES_TASK.to_toml())
    program = """
from fedledger_node.data.reading import read_table
from fedledger_node.features.fitting import DENSE_ENCODINGS, Task, fit_pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.seam import Alone
task = Task.load("task.toml")
prepared = prepare(task, read_table("rows.parquet"))
fit_pipeline(task, prepared, Alone(), DENSE_ENCODINGS).transform(prepared).tofile("matrix")
"""
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "POLARS_MAX_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | environment, check=True
    )
    expected = compute_matrix(ALL_FEATURES_TASK, make_table(2_000), 1, DENSE_ENCODINGS)
    assert Path(tmp_path, "matrix").read_bytes() == expected.tobytes()


def test_tree_encodings_pass_numbers_through_without_copy():
    table = make_table(100)
    task = make_task("a", "d")
    prepared = prepare(task, table)
    pipeline = fit_federated(task, table)
    assert pipeline.transform(prepared) is prepared.values
    np.testing.assert_array_equal(prepared.values.T, table["a", "d"].to_numpy().astype("f4"))
    assert "category_key" not in pipeline.to_manifest()["task"]


def test_scalers_match_reference_formulas():
    table = make_table(3_000)
    a, d = table["a"].to_numpy(), table["d"].to_numpy()

    def encode_feature(name="a", **settings):
        return compute_matrix(make_task({"name": name} | settings), table, 3)[0]

    for scale, values in {"standard": a, "log": np.log1p(a)}.items():
        expected = (values - values.mean()) / values.std()
        np.testing.assert_allclose(encode_feature(scale=scale), expected, atol=1e-4)
    # The ends lie on the public grid, up to an eighth beyond the extreme rows.
    min_max_values = encode_feature(scale="min_max")
    assert 0 <= min_max_values.min() < 0.01 < 0.88 < min_max_values.max() <= 1
    np.testing.assert_allclose(
        min_max_values / min_max_values.max(), (a - a.min()) / np.ptp(a), atol=1e-3
    )
    np.testing.assert_allclose(
        encode_feature(scale="rank"), a.argsort().argsort() / 3_000, atol=0.02
    )
    for impute, fill in {"median": np.nanmedian(d), "mean": np.nanmean(d), "zero": 0}.items():
        np.testing.assert_allclose(
            encode_feature("d", impute=impute), np.nan_to_num(d, nan=fill), atol=0.01
        )


def test_category_codes_are_shared_and_rare_values_get_last_code():
    table = make_table(1_200).with_columns(
        shop=pl.when(card=3).then(pl.lit("One bank's")).otherwise("shop")
    )
    table[0, "shop"], table[1, "shop"] = "one customer's", None
    task = make_task("shop")
    pipeline = fit_federated(task, table, 3, noise_multiplier=1.0)
    codes = pipeline.transform(prepare(task, table))[0]
    assert pipeline.features[0].categories == 14
    assert (codes[0], np.isnan(codes[1])) == (13, True)
    assert len(set(zip(table["shop"][2:], codes[2:], strict=True))) == len(set(codes[2:])) == 13
    assert "shop 1" not in json.dumps(pipeline.to_manifest())


def test_dense_encodings_one_hot_categories_and_encode_cycles():
    table = make_table(4).with_columns(shop=pl.Series(["B", "a", "new", None]), e=pl.arange(4))
    task = make_task({"name": "shop", "categories": ["A", "b"]}, {"name": "e", "period": 4})
    expected = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, -1], [1, 0, -1, 0]]
    np.testing.assert_allclose(compute_matrix(task, table, 1, DENSE_ENCODINGS), expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_noise_on_small_tables_keeps_features_standardized(seed):
    table = make_table(300, seed)
    pipeline = fit_federated(ALL_FEATURES_TASK, table, 3, DENSE_ENCODINGS, noise_multiplier=1.0)
    values = pipeline.transform(prepare(ALL_FEATURES_TASK, table))
    assert np.abs(values).max() < 20
    values_by_name = dict(zip((feature.name for feature in pipeline.features), values, strict=True))
    for name in ("a", "d", "km", "noisy", "pc_1"):
        assert abs(values_by_name[name].mean()) < 0.3
        assert 0.6 < values_by_name[name].std() < 1.6


@pytest.mark.parametrize("scale", ["standard", "min_max", "log"])
def test_rare_flag_stays_bounded_under_noise(scale):
    table = make_table(1_000).with_columns(e=pl.arange(1_000) == 0)
    assert (
        0.5
        < compute_matrix(
            make_task({"name": "e", "scale": scale}), table, 3, noise_multiplier=1.0
        ).max()
        <= 1
    )


@pytest.mark.parametrize("standardise", [True, False])
def test_federated_pca_matches_scikit_learn(standardise):
    table = make_table(2_000)
    columns = ["a", "b", "c", "e"]
    step = {"step": "pca", "name": "pc", "of": columns, "standardise": standardise}
    actual = compute_matrix(make_task("pc_1", "pc_2", "pc_3", "pc_4", steps=[step]), table, 5).T
    pooled = StandardScaler(with_std=standardise).fit_transform(table[columns].to_numpy())
    expected = PCA().fit_transform(pooled)
    signs = np.sign((actual * expected).sum(axis=0))
    np.testing.assert_allclose(actual * signs, expected, atol=1e-3)


@pytest.mark.parametrize("noise_multiplier", [0.0, 1.0])
def test_pca_preserves_auc_on_heart_dataset(public_data, noise_multiplier):
    table = read_table(public_data("heart.csv")).with_row_index("card")
    columns = table.columns[1:-1]
    task = Task(
        label="target",
        columns=dict.fromkeys(columns, "number"),
        steps=[{"step": "pca", "name": "pc", "of": columns}],
        features=[f"pc_{i + 1}" for i in range(13)],
    )
    baseline_auc, pca_auc = (
        cross_val_score(LogisticRegression(), x, table["target"], scoring="roc_auc").mean()
        for x in (
            StandardScaler().fit_transform(table[columns]),
            compute_matrix(task, table, 3, noise_multiplier=noise_multiplier).T,
        )
    )
    assert baseline_auc > 0.88
    assert pca_auc == pytest.approx(baseline_auc, abs=0.01)


def test_pipeline_from_manifest_transforms_unlabelled_rows():
    table = make_table(500)
    pipeline = fit_federated(ALL_FEATURES_TASK, table, 1, DENSE_ENCODINGS)
    loaded = Pipeline.from_manifest(json.loads(json.dumps(pipeline.to_manifest())))
    np.testing.assert_array_equal(
        loaded.transform(prepare(loaded.task, table.drop("y"))),
        pipeline.transform(prepare(ALL_FEATURES_TASK, table)),
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda document: document.update(format=0),
        lambda document: document["encoders"].pop(),
        lambda document: document["encoders"][0].update(spread=0),
        lambda document: document["encoders"][0].update(centre=float("nan")),
        lambda document: document["encoders"][2]["knots"].reverse(),
        lambda document: document["encoders"][5].update(count=3),
        lambda document: document["buckets"].clear(),
        lambda document: document["projections"]["pc"]["means"].pop(),
        lambda document: document["task"].pop("category_key"),
    ],
)
def test_corrupt_manifest_is_rejected(corrupt):
    manifest = fit_federated(ALL_FEATURES_TASK, make_table(300)).to_manifest()
    corrupt(manifest)
    with pytest.raises(InvalidInputError, match="feature pipeline is not valid"):
        Pipeline.from_manifest(manifest)


def test_manifest_with_newer_format_is_rejected():
    manifest = fit_federated(make_task("a"), make_table(10)).to_manifest()
    with pytest.raises(NewerFormatError, match="feature pipeline has format version 2"):
        Pipeline.from_manifest(manifest | {"format": 2})


def sample_federated(task, table, bank_count=1):
    def program(prepared, federation):
        return sample_training_rows(fit_pipeline(task, prepared, federation), prepared, federation)

    return run_banks(
        program, [prepare(task, part) for part in partition_table(table, bank_count, "card")]
    )


def test_random_sampling_is_partition_independent_and_calibrated():
    table = make_table(20_000)
    task = make_task("b", sampling={"method": "random"})
    (pooled,) = sample_federated(task, table)
    partitioned = sample_federated(task, table, 3)
    assert sorted(pooled.rows.values[0]) == sorted(
        np.hstack([sample.rows.values[0] for sample in partitioned])
    )
    assert {sample.negative_sampling_rate for sample in partitioned} == {
        pooled.negative_sampling_rate
    }
    assert pooled.rows.labels.sum() == table["y"].sum()
    assert pooled.rows.labels.mean() == pytest.approx(0.5, abs=0.02)
    model = LogisticRegression().fit(pooled.rows.values.T - 50, pooled.rows.labels)
    scores = model.predict_proba(table[["b"]].to_numpy() - 50)[:, 1]
    odds = pooled.negative_sampling_rate * scores / (1 - scores)
    assert (odds / (1 + odds)).mean() == pytest.approx(table["y"].mean(), rel=0.1)


def test_near_miss_keeps_negatives_closest_to_frauds():
    table = make_table(10).with_columns(b=pl.arange(10), y=pl.arange(10) >= 7)
    (sample,) = sample_federated(make_task("b", sampling={"method": "near_miss"}), table)
    assert (sample.rows.values[0].tolist(), sample.negative_sampling_rate) == (
        [4, 5, 6, 7, 8, 9],
        3 / 7,
    )


def test_untrainable_rows_affect_neither_scaler_nor_training_set():
    times = ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-20"]
    table = make_table(4).with_columns(
        t=pl.Series(times), b=pl.Series([1, 3, 900, 900]), y=pl.Series([0, 1, None, 1])
    )
    task = make_task({"name": "b", "scale": "standard"}, label_delay="7d")
    prepared = prepare(task, table)
    rows = sample_training_rows(fit_pipeline(task, prepared, Alone()), prepared, Alone()).rows
    np.testing.assert_allclose(rows.values, [[-1, 1]], atol=1e-4)
