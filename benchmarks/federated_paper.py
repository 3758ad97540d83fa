"""Reproduce tables 3 to 6 of the blockchain federated learning paper (DOI 10.7717/peerj-cs.2280).

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.federated_paper [FAMILY...]

docs/papers.md describes the method. The rows come from Brandon Harris's Sparkov generator.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from imblearn.under_sampling import NearMiss
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from benchmarks.families import BANK_COUNT, train_federated
from benchmarks.inputs import compute_scores, get_public_data_path
from benchmarks.running import print_table
from fedledger_node.data.splits import partition_table
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.learning.trees.growth import MAX_DEPTH
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan

CATEGORICAL_COLUMNS = ["merchant", "category", "gender", "job"]
NUMERIC_COLUMNS = ["amt", "lat", "long", "city_pop", "unix_time", "merch_lat", "merch_long"]
FEATURE_COLUMNS = CATEGORICAL_COLUMNS + NUMERIC_COLUMNS
TASK = Task.model_validate(
    {
        "format": 1,
        "label": "is_fraud",
        "columns": dict.fromkeys(FEATURE_COLUMNS, "number"),
        "features": [{"name": name, "scale": "none"} for name in FEATURE_COLUMNS],
    }
)

type Classifier = Callable[[PreparedRows], np.ndarray]
"""Returns the predicted label of each row."""


@dataclass(frozen=True)
class PaperExperiment:
    """The paper's results and settings for one model family.

    Attributes:
        best_version: The number of the paper's best version.
        metrics: Training accuracy, test accuracy, precision, recall and F1, from tables 4 and 5.
        estimator: A scikit-learn estimator with the settings of table 6.
        version_parameters: For each version, Fedledger's closest parameters to those of table 3.
    """

    best_version: int
    metrics: tuple[float, ...]
    estimator: Any
    version_parameters: tuple[dict, ...] = ({},) * 5

    @property
    def best_parameters(self) -> dict:
        """Fedledger's parameters for the paper's best version."""
        return self.version_parameters[self.best_version - 1]


@dataclass(frozen=True)
class PaperDataset:
    """The rows of the experiments, encoded and scaled to [0, 1].

    Attributes:
        training: The balanced training rows.
        bank_rows: The same rows, partitioned by card.
        test: The balanced test rows.
        full_test: All test rows, without undersampling.
    """

    training: PreparedRows
    bank_rows: list[PreparedRows]
    test: PreparedRows
    full_test: PreparedRows


EXPERIMENTS = {
    "decision_tree": PaperExperiment(
        4,
        (1, 0.9572, 0.9603, 0.9537, 1),
        DecisionTreeClassifier(max_depth=75, random_state=42),
        ({"depth": MAX_DEPTH},) * 5,
    ),
    "random_forest": PaperExperiment(
        1,
        (0.9999, 0.9507, 0.9624, 0.9375, 0.999),
        RandomForestClassifier(100, random_state=0),
        ({"depth": MAX_DEPTH, "trees": 100},) * 5,
    ),
    "naive_bayes": PaperExperiment(1, (0.8467, 0.8378, 0.9354, 0.7258, 0.8274), GaussianNB()),
    "logistic_regression": PaperExperiment(
        2,
        (0.7986, 0.7924, 0.825, 0.7424, 0.7896),
        LogisticRegression(fit_intercept=False, random_state=50),
    ),
    "svm": PaperExperiment(5, (0.7767, 0.7433, 0.7806, 0.6771, 0.7617), SVC(random_state=42)),
    "knn": PaperExperiment(
        2,
        (0.8076, 0.6946, 0.7458, 0.5908, 0.788),
        KNeighborsClassifier(5, p=1),
        tuple({"neighbours": count} for count in (5, 5, 5, 10, 10)),
    ),
}


def load_dataset() -> PaperDataset:
    """Read Sparkov, and encode, scale and undersample it as the paper does."""
    raw_tables = [
        pl.read_parquet(get_public_data_path(f"sparkov_{split_name}.parquet"))
        for split_name in ("train", "test")
    ]
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    column_transformer = make_column_transformer(
        (encoder, CATEGORICAL_COLUMNS), ("passthrough", NUMERIC_COLUMNS)
    )
    pipeline = make_pipeline(column_transformer, MinMaxScaler()).fit(raw_tables[0])
    full_training, full_test = (
        pl.DataFrame(pipeline.transform(table), FEATURE_COLUMNS).hstack(table["is_fraud", "cc_num"])
        for table in raw_tables
    )
    training = undersample_table(full_training)
    return PaperDataset(
        prepare(TASK, training),
        [prepare(TASK, table) for table in partition_table(training, BANK_COUNT, "cc_num")],
        prepare(TASK, undersample_table(full_test)),
        prepare(TASK, full_test),
    )


def undersample_table(table: pl.DataFrame) -> pl.DataFrame:
    """Balance the classes of `table` with NearMiss-1, preserving the row order."""
    sampler = NearMiss(version=1, n_neighbors=NearestNeighbors(n_neighbors=3, algorithm="brute"))
    sampler.fit_resample(table[FEATURE_COLUMNS].to_numpy(), table["is_fraud"].to_numpy())
    return table[np.sort(sampler.sample_indices_)]


def compute_metrics(
    classify: Classifier, training: PreparedRows, test: PreparedRows
) -> list[float]:
    """Return the metrics of `classify`, in the order of `PaperExperiment.metrics`."""
    predictions = classify(test)
    test_metrics = (accuracy_score, precision_score, recall_score, f1_score)
    return [
        accuracy_score(training.labels, classify(training)),
        *(metric(test.labels, predictions) for metric in test_metrics),
    ]


def to_classifier(model: Model) -> Classifier:
    """Return a classifier that thresholds the scores of `model` at 0.5."""
    return lambda rows: compute_scores(model, rows) > 0.5


def run_experiment(family: str, dataset: PaperDataset) -> tuple[list[str], list[list[str]]]:
    """Train `family` on `dataset`, and return its row of table 3 and its rows of tables 4 and 5."""
    experiment = EXPERIMENTS[family]
    training = dataset.training
    versions = []
    version_row = [family]
    for seed, parameters in enumerate(experiment.version_parameters):
        plan = Plan.create(family, "averaged", parameters | {"seed": seed})
        previous_version = versions[-1] if versions else None
        versions.append(train_federated(plan, TASK, dataset.bank_rows, previous_version))
        training_accuracy, test_accuracy, *_ = compute_metrics(
            to_classifier(versions[-1]), training, dataset.test
        )
        version_row.append(f"{100 * training_accuracy:.1f} / {100 * test_accuracy:.1f}")

    joint_plan = Plan.create(family, "joint", experiment.best_parameters)
    pooled_model = train_federated(joint_plan, TASK, [training])
    joint_model = train_federated(joint_plan, TASK, dataset.bank_rows)
    experiment.estimator.fit(training.values.T, training.labels)
    best_version = experiment.best_version
    classifiers = {
        "scikit-learn, pooled": lambda rows: experiment.estimator.predict(rows.values.T),
        "Fedledger, pooled": to_classifier(pooled_model),
        "five banks, joint": to_classifier(joint_model),
        f"five banks, averaged, v{best_version}": to_classifier(versions[best_version - 1]),
    }
    metrics_by_setup = {f"the paper, v{best_version}": list(experiment.metrics)}
    for setup, classify in classifiers.items():
        metrics_by_setup[setup] = compute_metrics(classify, training, dataset.test)
    metrics_by_setup["five banks, joint, all test rows"] = compute_metrics(
        to_classifier(joint_model), training, dataset.full_test
    )
    metric_rows = [
        [family, setup, *(f"{100 * value:.1f}" for value in metrics)]
        for setup, metrics in metrics_by_setup.items()
    ]
    return version_row, metric_rows


def main() -> None:
    """Run the experiments named on the command line, and print the paper's tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(EXPERIMENTS))
    families = parser.parse_args().families
    if unknown := set(families) - set(EXPERIMENTS):
        parser.error(
            f"The paper has no family {unknown.pop()!r}. Choose from {', '.join(EXPERIMENTS)}."
        )
    dataset = load_dataset()
    results = [run_experiment(family, dataset) for family in families]

    print("Table 3: training / test accuracy in per cent, five banks in averaged mode")
    print_table(["model", "v1", "v2", "v3", "v4", "v5"], [row for row, _ in results])
    print("Tables 4 and 5, in per cent")
    header = ["model", "", "training accuracy", "test accuracy", "precision", "recall", "F1"]
    print_table(header, [row for _, metric_rows in results for row in metric_rows])
    print("Table 6: the best version's settings")
    experiments = {family: EXPERIMENTS[family] for family in families}
    print_table(
        ["model", "version", "scikit-learn", "Fedledger, non-default parameters"],
        [
            [name, experiment.best_version, experiment.estimator, experiment.best_parameters or ""]
            for name, experiment in experiments.items()
        ],
    )


if __name__ == "__main__":
    main()
