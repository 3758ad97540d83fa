"""Reproduce tables 1 to 5 of Junfeng Shi's ANN and XGBoost paper (DOI 10.5220/0013212700004568).

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.ann_paper

docs/papers.md describes the method. The rows were collected and labelled by Worldline and the ULB
Machine Learning Group.
"""

from collections.abc import Sequence

from sklearn.metrics import classification_report, confusion_matrix

from benchmarks.families import BANK_COUNT, load_ulb_tables, train_federated
from benchmarks.inputs import compute_scores
from benchmarks.running import print_table
from fedledger_node.data.splits import partition_table
from fedledger_node.features.prepare import prepare
from fedledger_node.training.plan import Plan

PAPER_CONFUSION_COUNTS = {
    ("neural_network", "training"): (159_204, 0, 14, 273),
    ("neural_network", "test"): (85_298, 9, 26, 110),
    ("boosted_trees", "training"): (159_204, 0, 0, 287),  # The paper misprints 159,240.
    ("boosted_trees", "test"): (85_301, 6, 25, 111),
}
"""The paper's table 1: true negatives, false positives, false negatives and true positives."""


def format_class_metrics(confusion_counts: Sequence[int]) -> list[str]:
    """Return precision / recall / F1 for each class, their macro average and weighted average."""
    report = classification_report(
        [0, 0, 1, 1], [0, 1, 0, 1], sample_weight=confusion_counts, output_dict=True
    )
    return [
        " / ".join(f"{report[key][metric]:.3f}" for metric in ("precision", "recall", "f1-score"))
        for key in ("0", "1", "macro avg", "weighted avg")
    ]


def main() -> None:
    """Train both families, pooled and with five banks, and print them next to the paper's."""
    task, training, _, test = load_ulb_tables()
    rows_by_split = {"training": prepare(task, training), "test": prepare(task, test)}
    bank_rows_by_setup = {
        "Fedledger, pooled": [rows_by_split["training"]],
        "five banks": [prepare(task, table) for table in partition_table(training, BANK_COUNT)],
    }
    results = {case: {"the paper": counts} for case, counts in PAPER_CONFUSION_COUNTS.items()}
    for family in ("neural_network", "boosted_trees"):
        for setup, bank_rows in bank_rows_by_setup.items():
            model = train_federated(Plan.create(family, "joint", {}), task, bank_rows)
            for split_name, rows in rows_by_split.items():
                matrix = confusion_matrix(rows.labels, compute_scores(model, rows) > 0.5)
                results[family, split_name][setup] = matrix.ravel().tolist()

    print("Table 1")
    print_table(
        ["model", "rows", "", "accuracy", "TN", "FP", "FN", "TP"],
        [
            [*case, setup, f"{(counts[0] + counts[3]) / sum(counts):.2%}", *counts]
            for case, counts_by_setup in results.items()
            for setup, counts in counts_by_setup.items()
        ],
    )
    for number, ((family, split_name), counts_by_setup) in enumerate(results.items(), 2):
        print(f"Table {number}: precision / recall / F1 of {family} on the {split_name} rows")
        print_table(
            ["", "legitimate", "fraud", "macro average", "weighted average"],
            [[setup, *format_class_metrics(counts)] for setup, counts in counts_by_setup.items()],
        )


if __name__ == "__main__":
    main()
