"""Comparing hyperparameters by training on a bank's earlier rows and testing on its later rows."""

import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import polars as pl

from fedledger_node.data.splits import select_latest_rows
from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.evaluation.bootstrap import GROUP_COUNT, Bootstrap
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.schemas.local import Candidate, TrialInfo
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.statistics.ranking import compute_average_precision
from fedledger_node.training.plan import Plan, get_default_bounds
from fedledger_node.training.program import train_model
from fedledger_registry.errors import InvalidInputError

_UNSEARCHED_PARAMETERS = {"seed", "blur", "steps", "validation"}
_MAX_FACTOR = 3.0
"""A sampled value lies between its base value divided by this factor and multiplied by it."""
_MAX_ATTEMPTS = 10_000


@dataclass(frozen=True)
class ValidationSplit:
    """A bank's trainable rows, split into earlier training rows and later validation rows."""

    task: Task
    training_rows: PreparedRows
    validation_rows: PreparedRows
    validation_groups: Int64Array
    """Each validation row's bootstrap group. A card's correlated rows share a group."""

    @classmethod
    def from_snapshot(cls, datasets: DatasetService, data: PreparedSnapshot, task: Task) -> Self:
        """Use the last 30% of the trainable rows of `data` for validation, by time if there is one.

        Args:
            datasets: Reads the snapshot's time column.
            data: The prepared rows.
            task: The task for which `data` was prepared.

        Raises:
            InvalidInputError: One of the two parts has only one class.
        """
        table = datasets.read_table(data.snapshot, task).filter(data.prepared.trainable)
        is_later = select_latest_rows(task, table)
        rows = data.prepared.training
        for name, labels in (("earlier", rows.labels[~is_later]), ("later", rows.labels[is_later])):
            if labels.all() or not labels.any():
                raise InvalidInputError(
                    f"The {name} rows need both frauds and legitimate rows to compare "
                    "hyperparameters.",
                    "Add rows, or train without a search.",
                )
        units = pl.int_range(table.height, eager=True)
        if task.card:
            units = table[task.card].rank("dense").cast(pl.Int64).fill_null(units)
        groups = units.to_numpy()[is_later] % GROUP_COUNT
        return cls(task, rows.take(~is_later), rows.take(is_later), groups)

    def evaluate_plan(self, plan: Plan) -> Candidate:
        """Train `plan` on the training rows, and return its average precision on the others."""
        return self._describe_plan(plan, self._compute_scores(plan))

    def compare_plans(self, own_plan: Plan, shared_plan: Plan) -> TrialInfo:
        """Train both plans. `shared_plan` has helped only if its gain is beyond chance."""
        own_scores, shared_scores = map(self._compute_scores, (own_plan, shared_plan))
        bootstrap = Bootstrap(self.validation_rows.labels, self.validation_groups)
        gain = bootstrap.evaluate(shared_scores).compute_gain_over(bootstrap.evaluate(own_scores))
        return TrialInfo(
            own=self._describe_plan(own_plan, own_scores),
            shared=self._describe_plan(shared_plan, shared_scores),
            gain=gain.average_precision,
            helped=gain.average_precision.low > 0,
        )

    def _compute_scores(self, plan: Plan) -> Doubles:
        model = train_model(plan, self.task, self.training_rows, Alone())
        return model.predictor.scores(model.pipeline.transform(self.validation_rows))

    def _describe_plan(self, plan: Plan, scores: Doubles) -> Candidate:
        average_precision = compute_average_precision(scores, self.validation_rows.labels)
        return Candidate(parameters=plan.parameters, average_precision=average_precision)


def generate_plans(base: Plan, fixed_parameters: Mapping[str, object]) -> Iterator[Plan]:
    """Yield `base`, and then distinct seeded random variations of its numeric parameters.

    The variations stay within the family's default bounds, and keep `fixed_parameters`.
    """
    yield base
    generator = random.Random(base.params.seed)
    bounds = get_default_bounds([base.family])
    seen_plans = [base]
    searched_parameters = {
        name: value
        for name, value in base.params.model_dump().items()
        if type(value) in (int, float) and name not in {*_UNSEARCHED_PARAMETERS, *fixed_parameters}
    }
    for _ in range(_MAX_ATTEMPTS):
        parameters = dict(base.parameters)
        for name, value in searched_parameters.items():
            if generator.random() < 0.5:
                sampled = float(f"{value * _MAX_FACTOR ** generator.uniform(-1, 1):.2g}")
                if bound := bounds.get(name):
                    sampled = min(max(sampled, bound.min), bound.max)
                parameters[name] = round(sampled) if isinstance(value, int) else sampled
        with suppress(InvalidInputError):
            if (plan := Plan.create(base.family, base.mode, parameters)) not in seen_plans:
                seen_plans.append(plan)
                yield plan
