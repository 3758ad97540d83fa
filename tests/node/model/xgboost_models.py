"""Trains the XGBoost models that the import tests compare with, in any release from 1.7 on.

It imports nothing from Fedledger. To write the archive of a release to `xgboost_releases/`, run it
in an environment that has the release. Those up to 3.1 need Python 3.11 and older libraries:

    python3.11 -m venv old
    old/bin/pip install xgboost==1.7.6 numpy==1.26.4 pandas==2.1.4 scikit-learn==1.3.2
    old/bin/python tests/node/model/xgboost_models.py
"""

import io
import json
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

ARCHIVE_DIRECTORY = Path(__file__).with_name("xgboost_releases")
SHOPS = ["Café", *(f"shop {code}" for code in range(7, 0, -1))]
SOFTPROB = {"objective": "multi:softprob", "num_class": 2}
DART = {"booster": "dart", "rate_drop": 0.5, "one_drop": 1}
FOREST = {"num_parallel_tree": 3, "subsample": 0.7, "colsample_bynode": 0.7}
SETTINGS_BY_CASE = {
    "hist": {},
    "approx": {"tree_method": "approx"},
    "exact": {"tree_method": "exact"},
    "lossguide": {"grow_policy": "lossguide", "max_leaves": 6, "max_depth": 0},
    "pruned": {"tree_method": "exact", "gamma": 6, "max_depth": 5},
    "single_leaves": {"gamma": 1e6},
    "monotone": {"monotone_constraints": "(1,0,0)", "alpha": 0.5, "max_delta_step": 0.7},
    "dart": DART,
    "dart_normalized_as_forest": DART | {"normalize_type": "forest", "sample_type": "weighted"},
    "dart_forest": DART | FOREST,
    "forest": FOREST,
    "categorical_partition": {"max_cat_to_onehot": 1},
    "categorical_one_hot": {"max_cat_to_onehot": 16},
    "categorical_approx_dart": DART | {"tree_method": "approx"},
    "base_score": {"base_score": 0.02, "scale_pos_weight": 3},
    "tiny_base_score": {
        "base_score": 1e-9,
        "min_child_weight": 0,
        "lambda": 0,
        "max_delta_step": 15,
    },
    "reg_logistic": {"objective": "reg:logistic"},
    "logitraw": {"objective": "binary:logitraw"},
    "logitraw_base_score": {"objective": "binary:logitraw", "base_score": 0.2},
    "softprob": SOFTPROB,
    "softmax_dart": SOFTPROB | DART | {"objective": "multi:softmax"},
    "early_stopping": {},
    "early_stopping_forest": FOREST,
    "early_stopping_dart": DART,
    "early_stopping_softprob_forest": SOFTPROB | FOREST,
}


def make_rows(row_count, seed):
    """Return a frame with missing numbers and categories, and its labels."""
    rng = np.random.default_rng(seed)
    amount = rng.lognormal(3, 1, row_count).round(2)
    nullable = np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count))
    codes = rng.integers(-1, len(SHOPS), row_count)
    margin = -2 + 2 * (amount > 30) + 1.5 * np.isnan(nullable) + 2 * (codes % 3 == 0)
    shop = pd.Categorical.from_codes(codes, SHOPS)
    frame = pd.DataFrame({"amount": amount, "nullable": nullable, "shop": shop})
    return frame, (rng.random(row_count) < 1 / (1 + np.exp(-margin))).astype(int)


def to_ordinal(frame):
    return frame.assign(shop=frame["shop"].cat.codes.replace(-1, np.nan))


def build_matrix(frame, labels=None, categorical=False):
    if categorical:
        return xgboost.DMatrix(frame, labels, enable_categorical=True, nthread=1)
    return xgboost.DMatrix(to_ordinal(frame), labels, nthread=1)


def train_case(case, test_frame):
    """Return the case's booster, and XGBoost's log-odds of fraud for `test_frame`."""
    categorical = case.startswith("categorical")
    settings = {"objective": "binary:logistic", "tree_method": "hist", "max_depth": 3, "nthread": 1}
    settings |= SETTINGS_BY_CASE[case]
    frame, labels = make_rows(400, 0)
    matrix = build_matrix(frame, labels, categorical)
    iteration_range = (0, 0)
    if case.startswith("early_stopping"):
        metrics = iter([3.0, 1.0, 2.0, 2.0])  # The second of four iterations is the best.
        booster = xgboost.train(
            settings | {"disable_default_eval_metric": 1},
            matrix,
            9,
            evals=[(matrix, "validation")],
            custom_metric=lambda *_: ("loss", next(metrics)),
            early_stopping_rounds=2,
            verbose_eval=False,
        )
        iteration_range = (0, booster.best_iteration + 1)
        assert booster.num_boosted_rounds() > iteration_range[1]
    else:
        booster = xgboost.train(settings, matrix, 4)
    test_matrix = build_matrix(test_frame, categorical=categorical)
    margins = booster.predict(test_matrix, output_margin=True, iteration_range=iteration_range)
    return booster, margins if margins.ndim == 1 else margins[:, 1] - margins[:, 0]


def train_classifier(classifier_class, test_frame, **settings):
    """Return the JSON file of a scikit-learn classifier, and its log-odds for `test_frame`."""
    classifier = classifier_class(n_estimators=3, max_depth=3, n_jobs=1, **settings)
    frame, labels = make_rows(400, 0)
    classifier.fit(to_ordinal(frame), labels)
    with tempfile.TemporaryDirectory() as directory:
        classifier.save_model(path := Path(directory, "model.json"))
        return path.read_bytes(), classifier.predict(to_ordinal(test_frame), output_margin=True)


def build_files():
    """Return the test rows, each case's model files, and XGBoost's log-odds, by file name."""
    test_frame, _ = make_rows(60, 1)
    files = {"rows.csv": test_frame.to_csv(index=False).encode()}
    margins = {}
    with warnings.catch_warnings(action="ignore"):  # Some settings are deprecated.
        for case in SETTINGS_BY_CASE:
            booster, case_margins = train_case(case, test_frame)
            for suffix in ("json", "ubj"):
                files[f"{case}.{suffix}"] = bytes(booster.save_raw(suffix))
                margins[f"{case}.{suffix}"] = case_margins.tolist()
        for classifier_class in (xgboost.XGBClassifier, xgboost.XGBRFClassifier):
            name = f"{classifier_class.__name__}.json"
            files[name], case_margins = train_classifier(classifier_class, test_frame)
            margins[name] = case_margins.tolist()
        files["missing.json"], _ = train_classifier(xgboost.XGBClassifier, test_frame, missing=-999)
    return files | {"margins.json": json.dumps(margins).encode()}


if __name__ == "__main__":
    with tarfile.open(ARCHIVE_DIRECTORY / f"{xgboost.__version__}.tar.xz", "w:xz") as archive:
        for name, content in build_files().items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
