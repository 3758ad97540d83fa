"""The privacy guarantee: declared sensitivities, the noise distribution and the accountant."""

import math

import numpy as np
import polars as pl
import pytest
from scipy import stats

from fedledger.demo.simulator import simulate
from fedledger_node.differential_privacy import mechanism as mechanism_module
from fedledger_node.differential_privacy.accountant import compute_total_rho
from fedledger_node.differential_privacy.mechanism import sample_discrete_gaussian
from fedledger_node.differential_privacy.programs import PRIVATE_PROGRAMS
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import COUNT, PUBLIC, UNBOUNDED, Alone
from fedledger_node.training.plan import Plan
from fedledger_node.training.private import (
    check_private_task,
    remove_history_steps,
    train_private_model,
)
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.replay.policy import Policy
from tests.support.banks import run_banks
from tests.support.privacy import DELTA, check_total_cost, make_mechanism, measure_privacy_costs

SIMULATION = simulate(1, cards=2500, days=30)
TABLE = SIMULATION.banks[0]
ZEROS = np.zeros(40_000, np.int64)


def undeclare_categories(task):
    """Return `task` with one feature's categories undeclared, so that finding them takes sums."""
    document = task.with_key("0" * 64).to_document()
    document["features"] = [
        feature if feature["name"] != "category" else "category" for feature in document["features"]
    ]
    return Task.model_validate(document)


CARD_LEVEL_TASK = undeclare_categories(SIMULATION.task)
ROW_LEVEL_TASK = remove_history_steps(CARD_LEVEL_TASK)
DISTINCT_PROGRAMS = list({program: name for name, program in PRIVATE_PROGRAMS.items()}.values())


def make_plan(family, mode, **parameters):
    small_parameters = {"boosted_trees": {"trees": 3}, "random_forest": {"trees": 3}}.get(
        family, {}
    )
    return Plan.create(family, mode, small_parameters | parameters, budget=1)


# A row of a new card always counts towards its category.
FRAUD = TABLE.filter(is_fraud=1).head(1).with_columns(card=pl.lit("new card"))


@pytest.mark.parametrize("program", DISTINCT_PROGRAMS)
def test_cost_of_one_transaction_is_within_charge(program):
    extreme = FRAUD.with_columns(amount=1e30, distance_km=-5.0, category=pl.lit("unheard of"))
    plan = make_plan(*program, **{"steps": 4} if program[1] == "averaged" else {})
    for added in (FRAUD, extreme, FRAUD.with_columns(pl.col("is_fraud") * 0)):
        cost = check_total_cost(
            measure_privacy_costs(plan, ROW_LEVEL_TASK, [TABLE, pl.concat([TABLE, added])])
        )
        # An averaged update rarely reverses completely, whereas a count always changes by one.
        assert cost > (0.02 if program[1] == "averaged" else 0.8)


def test_clipped_gradient_bound_is_tight():
    plan = make_plan("neural_network", "averaged", steps=4, clip=0.001)
    assert (
        check_total_cost(
            measure_privacy_costs(plan, ROW_LEVEL_TASK, [TABLE, pl.concat([TABLE, FRAUD])])
        )
        > 0.95
    )


@pytest.mark.parametrize(
    "plan",
    [
        make_plan("boosted_trees", "joint"),
        make_plan("neural_network", "averaged", steps=4, clip=0.001),
    ],
)
def test_cost_of_one_card_is_within_charge(plan):
    card = pl.concat([FRAUD] * 50).with_columns(card=pl.lit("new"))
    costs = measure_privacy_costs(
        plan, CARD_LEVEL_TASK, [TABLE, pl.concat([TABLE, card])], rows_per_card=5
    )
    assert check_total_cost(costs) > 0.8


def is_gaussian(noise, deviation):
    variance_quantile = stats.chi2.cdf((noise**2).sum() / deviation**2, len(noise))
    smoothed = noise + np.random.default_rng(0).uniform(-0.5, 0.5, len(noise))
    normality_pvalue = stats.kstest(smoothed / math.sqrt(deviation**2 + 1 / 12), "norm").pvalue
    return 1e-4 < variance_quantile < 1 - 1e-4 and normality_pvalue > 1e-4


@pytest.mark.parametrize("colluders", [1, 3])
@pytest.mark.parametrize("factor", [1, 0.5])
def test_honest_banks_noise_matches_required_deviation(colluders, factor, monkeypatch):
    def sample_scaled(count, deviation, stream):
        return sample_discrete_gaussian(count, factor * deviation, stream)

    def run_bank(bank_index, federation):
        allowance = make_mechanism(federation, 1.0, bank_index, colluders=colluders).allocate(
            0.5, 1, squared_sensitivity=4
        )
        # The colluders know their own noise, so here they add none.
        return (
            federation.sum(ZEROS, PUBLIC) if bank_index < colluders else allowance.sum(ZEROS, COUNT)
        )

    monkeypatch.setattr(mechanism_module, "sample_discrete_gaussian", sample_scaled)
    required_deviation = math.sqrt(4 / (2 * 0.5 * compute_total_rho(1.0, DELTA)))
    assert is_gaussian(run_banks(run_bank, range(5))[0], required_deviation) == (factor == 1)


@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_total_rho_satisfies_exact_gaussian_bound(epsilon):
    """Use Balle and Wang's formula, which is independent of the accountant."""
    mu = math.sqrt(2 * compute_total_rho(epsilon, DELTA))
    low, high = (stats.norm.cdf(sign * mu / 2 - epsilon / mu) for sign in (-1, 1))
    assert DELTA / 100 < high - math.exp(epsilon) * low <= DELTA


def test_program_cannot_exceed_its_allocation():
    mechanism = make_mechanism(Alone())
    allowance = mechanism.allocate(0.9, 1, squared_sensitivity=1)
    for invalid_sensitivity in (UNBOUNDED, PUBLIC):
        with pytest.raises(ConflictError, match="positive bound"):
            allowance.sum(ZEROS[:1], invalid_sensitivity)
    allowance.sum(ZEROS[:1], COUNT)
    with pytest.raises(ConflictError, match="more sums than it allocated"):
        allowance.sum(ZEROS[:1], COUNT)
    with pytest.raises(ConflictError, match="more than the round's budget"):
        mechanism.allocate(0.2, 1, squared_sensitivity=1)


@pytest.mark.parametrize("program", DISTINCT_PROGRAMS)
def test_banks_get_identical_predictive_model_within_budget(program):
    from sklearn.metrics import roc_auc_score

    def train(part, federation):
        mechanism = make_mechanism(federation, 20, part[0])
        model = train_private_model(
            make_plan(*program), ROW_LEVEL_TASK, prepare(ROW_LEVEL_TASK, part[1]), mechanism
        )
        return model.to_bytes(), model, mechanism.accountant.epsilon

    results = run_banks(train, [(bank_index, TABLE[bank_index::3]) for bank_index in range(3)])
    content, model, epsilon = results[0]
    assert {result[0] for result in results} == {content} and 19.5 < epsilon <= 20
    scores = type(model).from_bytes(content).scores(TABLE)
    assert roc_auc_score(TABLE["is_fraud"], scores) > 0.7


@pytest.mark.parametrize("program", DISTINCT_PROGRAMS)
def test_low_cardinality_rows_give_predictive_model(program):
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    fraud = rng.random(5000) < 0.1
    online = rng.random(5000) < np.where(fraud, 0.9, 0.1)
    kind = np.where(online, "online", rng.choice(["chip", "stripe", "tap", "phone"], 5000))
    table = pl.DataFrame({"kind": kind, "constant": 1.0, "gap": np.nan, "fraud": fraud})
    columns = {"kind": "category", "constant": "number", "gap": "number"}
    task = Task.model_validate(
        {"format": 1, "label": "fraud", "columns": columns, "features": list(columns)}
    ).with_key("0" * 64)
    model = train_private_model(
        make_plan(*program), task, prepare(task, table), make_mechanism(Alone(), 20)
    )
    assert roc_auc_score(fraud, model.scores(table)) > 0.85


@pytest.mark.parametrize("program", DISTINCT_PROGRAMS)
def test_training_fails_when_noise_hides_every_category(program):
    table = pl.DataFrame({"shop": [f"s{i % 1500}" for i in range(3000)], "fraud": [0, 1] * 1500})
    task = Task.model_validate(
        {"format": 1, "label": "fraud", "columns": {"shop": "category"}, "features": ["shop"]}
    ).with_key("0" * 64)
    with pytest.raises(InvalidInputError, match="noise hides"):
        train_private_model(
            make_plan(*program), task, prepare(task, table), make_mechanism(Alone(), 1)
        )


def test_training_fails_when_noise_hides_frauds():
    plan = make_plan("boosted_trees", "joint")
    rows = prepare(ROW_LEVEL_TASK, TABLE.head(200))
    with pytest.raises(InvalidInputError, match="detect under the noise"):
        train_private_model(plan, ROW_LEVEL_TASK, rows, make_mechanism(Alone(), 0.1))


def test_history_by_coarsened_card_column_is_rejected():
    policy = Policy.model_construct(epsilon=1.0, delta=DELTA, rows_per_card=5)
    document = CARD_LEVEL_TASK.to_document()

    def prepend_step(step):
        return Task.model_validate(document | {"steps": [step, *document["steps"]]})

    check_private_task(policy, prepend_step({"step": "token", "of": "card"}))
    with pytest.raises(ConflictError, match="features from other rows"):
        check_private_task(policy, prepend_step({"step": "ip_prefix", "of": "card"}))
