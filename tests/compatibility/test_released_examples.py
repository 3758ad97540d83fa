"""The examples in the docs of release 1 run unchanged, on the consortium that it stored."""

import hashlib
import json
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from fedledger import Client
from fedledger.demo.simulator import simulate
from fedledger_registry.hub.client import HubClient
from fedledger_registry.identity import load_identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.statements.kinds import Join, ProposeRound
from tests.compatibility import scenarios
from tests.compatibility.services import (
    BANKS,
    TIMEOUT_SECONDS,
    ConsortiumProcesses,
    extract_archive,
    run_command,
    send_request,
)
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.tutorial_ports import substitute_free_ports

EXAMPLE_DIRECTORY = Path(__file__).parent / "release_1" / "examples"
REPOSITORY_ROOT = Path(__file__).parents[2]


def run_example(name, replacements=(), **variables):
    """Execute the example `name` with the `variables` that its page assumes; return its globals."""
    source = (EXAMPLE_DIRECTORY / f"{name}.txt").read_text()
    for old, new in dict(replacements).items():
        assert old in source
        source = source.replace(old, new)
    exec(compile(source, name, "exec"), variables)
    return variables


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """The stored consortium, whose nodes have the family and the route of `extending.md`."""
    with (
        ConsortiumProcesses(extract_archive(tmp_path_factory.mktemp("examples"))) as processes,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
        processes.start_services("chain", "hub")
        program = [sys.executable, "-m", "tests.compatibility.extended_node"]
        processes.start_services(*BANKS, program=program)
        yield processes


@pytest.fixture(scope="module")
def clients(processes):
    return [processes.create_client(bank) for bank in BANKS]


@pytest.fixture
def rows(processes, tmp_path, monkeypatch):
    """Enter a directory with the files that the examples name; return earlier and later rows."""
    monkeypatch.chdir(tmp_path)
    Path("bank").mkdir()
    for name, source in {
        "admin.token": "north/admin.token",
        "bank/admin.token": "north/admin.token",
        "task.toml": "inputs/task.toml",
        "2025.csv": "inputs/north.csv",
        "2026.parquet": "inputs/later.parquet",
        "model.fedledger": "models/boosted_trees.fedledger",
    }.items():
        (processes.directory / source).copy(name)
    return pl.read_csv("2025.csv"), pl.read_parquet("2026.parquet")


@pytest.fixture
def node_url(processes):
    """The replacement of the examples' fixed port by the free one of this run."""
    return {"http://127.0.0.1:8700": processes.urls["north"]}


def test_data_example_builds_feature_matrix(rows):
    variables = run_example("data_1")
    assert variables["matrix"].shape == (len(variables["pipeline"].features), rows[0].height)


def test_scoring_examples_label_and_explain(clients, rows):
    earlier, later = rows
    payment = json.loads(later.drop("is_fraud").tail(1).write_json())[0]
    result = run_example("scoring_1", client=clients[0], payment=payment)["result"]
    assert clients[0].scoring.explain(result.id).fraud is True

    model = run_example("scoring_2", frame=later, earlier=earlier)["model"]
    assert model.predict_proba(later, history=earlier).shape == (later.height, 2)


def test_encryption_example_matches_plaintext_scores(processes, clients, rows):
    history, table = rows[0], rows[1].head(20)
    clients[2].serving.pin("fraud", 2)  # A logistic regression; trees cannot score ciphertexts.
    token = processes.directory / "west" / "admin.token"
    variables = {"url": processes.urls["west"], "token": token, "table": table, "history": history}
    scores = run_example("encryption_1", Client=Client, **variables)["scores"]
    expected = clients[1].models.load("fraud", 2).predict_proba(table, history=history)[:, 1]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_families_example_compares_two_plans(processes, clients):
    # The stored agreement must be amended before it allows a joint tree round.
    agreement_id = scenarios.create_agreement(
        clients, processes.directory, "depths", "transactions", max_rounds_on_same_rows=1000
    )
    replacements = {"agreement=1": f"agreement={agreement_id}"}
    variables = run_example("families_1", replacements, client=clients[0])
    assert len(variables["outcomes"]) == len(clients[0].models.versions("depths")) == 2
    assert b"<svg" in variables["svg"]


def test_governance_example_votes_and_amends(clients, rows, node_url, capsys):
    amendment = run_example("governance_1", node_url)["amendment"]
    assert (amendment.amends, amendment.policy.max_rounds) == (1, 24)
    assert [motion.action for motion in clients[0].members.motions()] == ["suspend"]
    assert capsys.readouterr().out.splitlines()[-1] == "1"


def test_api_examples_train_register_and_load(clients, rows, node_url):
    def sign_at_other_banks(agreement_id):
        # The stored rows have been in more rounds than a default agreement allows.
        new_tables = simulate(2, seed=1, cards=200, days=30).banks
        for client, table in zip(clients[1:], new_tables, strict=True):
            row_id = pl.format("new-{}", pl.int_range(pl.len()))
            table.with_columns(id=row_id, merchant="category").write_parquet("new.parquet")
            client.datasets.register("new", ["new.parquet"])
            client.agreements.sign(agreement_id, "new")

    pause = {"# Once every participant has signed:": "sign_at_other_banks(agreement.id)"}
    variables = run_example("api_1", node_url | pause, sign_at_other_banks=sign_at_other_banks)
    digest = hashlib.sha256(Path("fraud.fedledger").read_bytes()).hexdigest()
    assert variables["published"].digest == digest

    variables = run_example("api_2", node_url, Client=Client, Path=Path)
    assert variables["own"].digest == digest
    assert variables["scores"].shape == (rows[1].height,)


def test_scorecard_family_trains_and_scores_on_nodes(processes, clients, rows):
    terms = {"families": ["scorecard"], "max_rounds_on_same_rows": 1000}
    directory = processes.directory
    agreement_id = scenarios.create_agreement(clients, directory, "points", "transactions", **terms)
    plan = {"family": "scorecard", "parameters": {"caution": 10}}
    published = scenarios.train_version(clients[0], agreement_id, **plan)

    # The default bounds come from the example's `usual_bounds`.
    bounds = clients[0].agreements.get(agreement_id).policy.bounds["caution"]
    assert (bounds.min, bounds.max) == (1, 100)

    Path("points.fedledger").write_bytes(clients[1].models.download("points", published.version))
    command = [sys.executable, "-m", "tests.compatibility.extended_node", "score"]
    subprocess.run([*command, "points.fedledger", "2025.csv", "--out", "scores.csv"], check=True)
    assert roc_auc_score(rows[0]["is_fraud"], pl.read_csv("scores.csv")["score"]) > 0.8


def test_route_example_checks_role_and_writes_audit_detail(processes, clients):
    url = processes.urls["west"] + "/v1/rounds"
    viewer, trainer = (clients[2].access.issue("ana", [role]) for role in ("viewer", "trainer"))
    tokens = [None, viewer.token, trainer.token]
    assert [send_request("POST", url, token).status for token in tokens] == [401, 403, 200]
    (entry,) = clients[2].access.audit(limit=1)
    assert (entry.person, entry.detail) == ("ana", "round 7")


class TestWithoutNodes:
    """These examples act as the members themselves, so only the chain and the hub run."""

    @pytest.fixture(scope="class")
    @staticmethod
    def directory(tmp_path_factory):
        with ConsortiumProcesses(extract_archive(tmp_path_factory.mktemp("members"))) as processes:
            processes.start_services("chain", "hub")
            yield processes.directory

    @pytest.fixture(scope="class")
    @staticmethod
    def identities(directory):
        return [
            load_identity(directory / bank / "keystore.json", read_password(directory, bank))
            for bank in BANKS
        ]

    def test_ledger_example_promotes_version(self, directory):
        champions = []
        for bank in BANKS[:2]:
            (directory / bank / "keystore.json").copy(directory / bank / "keys.json")
            with chdir(directory / bank):
                variables = run_example("ledger_1", password=read_password(directory, bank))
            champions.append(variables["champion"].number)
        assert champions == [1, 3]

    def test_hub_example_stores_artifact_and_sums_vectors(self, directory, identities):
        consortium = Consortium.load(directory / "consortium.json")
        round_id = (
            len(json.loads((directory / "expected.json").read_text())["responses"]["/v1/rounds"])
            + 1
        )
        deadline = int(time.time()) + TIMEOUT_SECONDS
        with Ledger(consortium) as ledger, ThreadPoolExecutor(len(BANKS)) as pool:
            ledger.submit(identities[0].signer, ProposeRound(1, "{}", deadline, deadline))
            for identity in identities:
                join = Join(round_id, secrets.token_hex(32), secrets.token_hex(32))
                ledger.submit(identity.signer, join)
            variables = {
                **{"consortium": consortium, "ledger": ledger, "model_bytes": b"a model"},
                **{"agreement_id": 1, "new_member_id": 2, "round_id": round_id},
                **{"deadline": deadline, "words": np.array([1, 2**63], np.uint64)},
            }
            results = pool.map(
                lambda identity: run_example("hub_1", identity=identity, **variables), identities
            )
            assert [result["total"].tolist() for result in results] == [[3, 2**63]] * len(BANKS)

    def test_stored_hub_artifact_decrypts_before_and_after_key_rotation(
        self, directory, identities
    ):
        consortium = Consortium.load(directory / "consortium.json")
        content = (directory / "models" / "boosted_trees.fedledger").read_bytes()
        with Ledger(consortium) as ledger:
            ledger.sync()
            for identity in identities[:2]:  # `south` has rotated its keys since the push.
                with HubClient(consortium.hub_url, ledger, identity) as hub:
                    assert hub.pull(hashlib.sha256(content).hexdigest()) == content


def read_password(directory, bank):
    return (directory / f"{bank}.password").read_text().strip()


@pytest.mark.slow
def test_released_tutorial_runs_unchanged(tmp_path):
    script = substitute_free_ports((EXAMPLE_DIRECTORY / "tutorial.sh").read_text())
    search_path = os.pathsep.join([str(Path(FEDLEDGER_EXECUTABLE).parent), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": search_path, "no_proxy": "localhost"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, (process.stdout[-2000:], process.stderr)

    report = json.loads(run_command("verify", tmp_path / "evidence.zip", "--json"))
    assert report["members"]["west"] == "removed"
    assert [decision["champion"] for decision in report["decisions"]] == [1, 2, 1]
