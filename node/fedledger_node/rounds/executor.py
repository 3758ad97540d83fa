"""A bank's computation in a round: training and the joint evaluation."""

from dataclasses import replace

from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.evaluation.joint_statistics import SQUARED_L2_SENSITIVITY
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.family import Progress
from fedledger_node.model.file import Model
from fedledger_node.rounds.inputs import RoundInputs
from fedledger_node.training.private import (
    create_mechanism,
    limit_rows_per_card,
    train_private_model,
)
from fedledger_node.training.program import train_model
from fedledger_node.training.sharded.dataset import ShardedDataset

_EVALUATION_BUDGET_FRACTION = 0.2


class RoundExecutor:
    """Runs the computation of rounds. It does not write to the ledger or connect to the hub."""

    def __init__(self, datasets: DatasetService, evaluations: EvaluationService) -> None:
        self._datasets = datasets
        self._evaluations = evaluations

    def execute(
        self,
        inputs: RoundInputs,
        federation: Federation,
        secret: bytes,
        source_model: Model | None,
        progress: Progress,
    ) -> Model:
        """Run every sum of the round, and return the trained model.

        Args:
            inputs: The round and the bank's rows.
            federation: The secure sum with the other banks.
            secret: The round's secret, from which a private round derives its noise.
            source_model: The model that the plan continues, if any.
            progress: Called with the completed and the total number of steps.
        """
        plan = inputs.plan
        data = inputs.data
        if isinstance(data, ShardedDataset):
            model = data.train(plan, federation, progress, inputs.deadline)
        elif plan.budget:
            return self._execute_privately(inputs, data, federation, secret, progress)
        else:
            model = train_model(
                plan, inputs.signed.task, data.prepared, federation, progress, source_model
            )
        if inputs.holdout and federation.bank_count > 1:
            self._evaluations.contribute_to_joint_evaluation(
                inputs.round, plan, inputs.holdout, model, federation
            )
        return model

    def _execute_privately(
        self,
        inputs: RoundInputs,
        data: PreparedSnapshot,
        federation: Federation,
        secret: bytes,
        progress: Progress,
    ) -> Model:
        task = inputs.signed.task
        policy = inputs.signed.policy
        rows = data.prepared
        if policy.rows_per_card and task.card:
            cards = self._datasets.read_table(data.snapshot, task)[task.card]
            rows = rows.take(limit_rows_per_card(rows, cards, policy.rows_per_card))
        mechanism = create_mechanism(policy, inputs.round.budget, federation, secret)
        training_fraction = 1 - _EVALUATION_BUDGET_FRACTION * inputs.plan.evaluate
        training_mechanism = replace(mechanism, budget_fraction=training_fraction)
        model = train_private_model(inputs.plan, task, rows, training_mechanism, progress)
        if inputs.holdout:
            noisy_sum = mechanism.allocate(_EVALUATION_BUDGET_FRACTION, 1, SQUARED_L2_SENSITIVITY)
            self._evaluations.contribute_to_joint_evaluation(
                inputs.round, inputs.plan, inputs.holdout, model, noisy_sum
            )
        return model
