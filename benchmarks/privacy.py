"""Measure average precision as a function of epsilon, under differential privacy.

    python -m benchmarks.privacy [--family NAME] [--mode MODE] [--runs N] [EPSILON...]

Five banks run as threads over the real secure aggregation, with default settings. Delta is 1e-7,
and the unit of privacy is one transaction. Each run samples new noise.
"""

import argparse
import secrets
import statistics
from datetime import UTC, datetime

from sklearn.metrics import average_precision_score

from benchmarks import inputs
from fedledger.demo.inputs import load_demo_inputs
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Federation
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.private import create_mechanism, train_private_model
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.replay.policy import Policy
from tests.support.banks import run_banks


def evaluate_private_model(
    plan: Plan, task: Task, bank_rows: list[PreparedRows], test_rows: PreparedRows, epsilon: float
) -> float:
    """Train once under differential privacy.

    Args:
        plan: The family, the mode and the parameters.
        task: The task that prepared the rows.
        bank_rows: The training rows of each of the five banks.
        test_rows: The rows to evaluate on.
        epsilon: The privacy budget.

    Returns:
        The average precision on `test_rows`, or 0 if the round produces no model.
    """
    policy = Policy(
        model="fraud",
        participants=list("abcde"),
        task=task.compute_digest(),
        expires=datetime.now(UTC),
        epsilon=epsilon,
        delta=1e-7,
        colluders=1,
    )

    def run_bank(rows: PreparedRows, federation: Federation) -> Model:
        mechanism = create_mechanism(policy, plan.budget_units, federation, secrets.token_bytes(32))
        return train_private_model(plan, task, rows, mechanism)

    try:
        model = run_banks(run_bank, bank_rows)[0]
    except InvalidInputError:
        return 0.0
    return average_precision_score(test_rows.labels, inputs.compute_scores(model, test_rows))


def main() -> None:
    """Print the median and the range of average precision for each data set and epsilon."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("epsilons", nargs="*", type=float, default=[0.25, 0.5, 1, 2, 4, 8])
    parser.add_argument("--family", default="boosted_trees")
    parser.add_argument("--mode", default="joint")
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    plan = Plan.create(options.family, options.mode, {}, budget=1)
    for name, source in (
        ("Sparkov", inputs.get_sparkov_source()),
        ("ULB", inputs.get_ulb_source()),
    ):
        demo_inputs = load_demo_inputs(source, 5)
        task = demo_inputs.task
        bank_rows = [prepare(task, table) for table in demo_inputs.banks]
        test_rows = prepare(task, demo_inputs.test)
        for epsilon in options.epsilons:
            precisions = [
                evaluate_private_model(plan, task, bank_rows, test_rows, epsilon)
                for _ in range(options.runs)
            ]
            print(
                f"{name:<8} epsilon {epsilon:<5g} median {statistics.median(precisions):.3f} "
                f"({min(precisions):.3f} to {max(precisions):.3f})"
            )


if __name__ == "__main__":
    main()
