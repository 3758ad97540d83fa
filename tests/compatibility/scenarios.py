"""The steps that both the release (to record results) and the tests (to compare them) run."""

import json

import polars as pl

import fedledger
from fedledger import AgreementRequest, RoundRequest
from tests.compatibility.services import BANKS, wait_until

FAMILY_PARAMETERS = {
    "boosted_trees": {"trees": 6, "depth": 4},
    "logistic_regression": {"iterations": 8},
    "random_forest": {"trees": 4, "depth": 5},
    "decision_tree": {"depth": 5},
    "svm": {"components": 16, "iterations": 8},
    "naive_bayes": {},
    "knn": {"prototypes": 12},
    "neural_network": {"width": 8, "steps": 3, "batches": 5, "batch_size": 64},
}
AVERAGING_RULES = ["median", "trimmed_mean", "multi_krum", "norm_clipping"]

# The stored agreements must stay in force whenever the tests run.
EXPIRY = "2200-01-01T00:00:00Z"

PERMISSIVE_TERMS = {
    "families": [*FAMILY_PARAMETERS, "ensemble"],
    "modes": ["joint", "averaged"],
    "aggregations": [*AVERAGING_RULES, "homomorphic"],
    "updates_visible": True,
}


def create_agreement(clients, directory, model, dataset, **terms):
    """Propose an agreement on the frozen task, sign it at every bank, and return its id."""
    task = (directory / "inputs" / "task.toml").read_text()
    request = AgreementRequest(model=model, task=task, expires=EXPIRY, **terms)
    agreement = clients[0].agreements.propose(request)
    for client in clients:
        client.agreements.sign(agreement.id, dataset)
    return agreement.id


def register_datasets(clients, directory, name):
    """Register each bank's frozen CSV file as the data set `name`, and `north`'s late labels."""
    inputs = directory / "inputs"
    for bank, client in zip(BANKS, clients, strict=True):
        client.datasets.register(name, [inputs / f"{bank}.csv"])
    clients[0].datasets.add_labels(
        name, [inputs / "labels.csv"], (inputs / "task.toml").read_text()
    )


def create_noiseless_agreement(clients, directory, model, **terms):
    """Register the frozen CSV files again, and return the id of an agreement with `blur=0`."""
    register_datasets(clients, directory, model)
    return create_agreement(clients, directory, model, model, blur=0, **PERMISSIVE_TERMS | terms)


def train_version(client, agreement_id, **plan):
    """Run a round with `plan`, and return it once it is published."""
    request = RoundRequest(agreement=agreement_id, join_seconds=600, **plan)
    return client.rounds.follow(client.rounds.propose(request).id)


def promote_version(clients, number):
    """Make version `number` of `fraud` the champion with the votes of `north` and `west`.

    `south` must have proposed its round, since a proposer cannot approve their own version.
    """
    for client in clients[::2]:
        client.models.promote("fraud", number)
    wait_until(lambda: clients[0].serving.get("fraud").champion == number, f"champion {number}")


def score_next_payment(client, directory):
    """Score a payment whose card's latest transactions exist only in the node's scoring history."""
    payment = json.loads((directory / "inputs" / "next_payment.json").read_text())
    (result,) = client.scoring.score([payment]).results
    return client.scoring.explain(result.id)


def score_model_file(directory, name):
    """Return the fraud probabilities of the model file `name` for the frozen later rows."""
    model = fedledger.load_model(directory / "models" / f"{name}.fedledger")
    rows = pl.read_parquet(directory / "inputs" / "later.parquet").head(200)
    history = pl.read_csv(directory / "inputs" / "north.csv")
    return model.predict_proba(rows, history=history)[:, 1].tolist()
