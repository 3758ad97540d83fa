"""The chain, hub and nodes start from the directories of release 1, and keep working."""

import json
import shutil
from pathlib import Path

import pytest

from fedledger import AgreementRequest, FedledgerError
from tests.compatibility import scenarios
from tests.compatibility.comparison import find_differences
from tests.compatibility.services import (
    BANKS,
    ConsortiumProcesses,
    extract_archive,
    run_command,
    wait_until,
)

DIGEST_CASES = json.loads((Path(__file__).parent / "release_1" / "digests.json").read_text())


def read_expected(processes):
    return json.loads((processes.directory / "expected.json").read_text())


def find_response_differences(processes):
    """Compare what the node `north` returns now with what it returned under the release."""
    released = read_expected(processes)["responses"]
    wait_until(lambda: processes.get_json("north", "/v1/models"), "the node to read the ledger")
    current = {path: processes.get_json("north", path) for path in released}

    # The audit log lists its newest entries first, and a restore appends one.
    audit_path = "/v1/audit?limit=1000"
    current[audit_path] = current[audit_path][-len(released[audit_path]) :]

    # At each start, a node judges the open candidates again and updates its verdicts' times.
    for verdict in released["/v1/models/fraud/verdicts"]:
        del verdict["time"]
    return list(find_differences(released, current))


@pytest.fixture(scope="module")
def started_consortium(tmp_path_factory):
    """The processes, and their differences from the release before any test changed them."""
    with ConsortiumProcesses(extract_archive(tmp_path_factory.mktemp("consortium"))) as processes:
        options = ["--source-key", read_expected(processes)["source_key"]]
        processes.start_services("chain", "hub", *BANKS, node_options=options)
        yield processes, find_response_differences(processes)


@pytest.fixture(scope="module")
def processes(started_consortium):
    return started_consortium[0]


@pytest.fixture(scope="module")
def clients(processes):
    return [processes.create_client(bank) for bank in BANKS]


@pytest.fixture(scope="module")
def noiseless_agreement_id(processes, clients):
    return scenarios.create_noiseless_agreement(
        clients, processes.directory, "digests", max_rounds_on_same_rows=1000
    )


def test_node_returns_every_stored_record(started_consortium):
    _, differences = started_consortium
    assert differences == []


def test_card_history_continues(processes, clients):
    released = read_expected(processes)["next_decision"]
    assert released["features"]["card_count_1h"] >= 3
    decision = scenarios.score_next_payment(clients[0], processes.directory)
    assert list(find_differences(released, decision.model_dump(mode="json"))) == []


def test_stored_tokens_keep_their_roles_and_revocations(processes):
    scorer = processes.create_client("north", "payments")
    # Reaching the validation of a malformed payment shows the role, and logs no decision.
    with pytest.raises(FedledgerError, match=r"amount|card|time"):
        scorer.scoring.score([{"amount": "not a number"}])
    with pytest.raises(FedledgerError, match="admin"):
        scorer.access.tokens()
    with pytest.raises(FedledgerError, match="revoked"):
        processes.create_client("north", "revoked").models.all()


def test_signed_data_file_is_accepted_only_unaltered(processes, clients, tmp_path):
    inputs = processes.directory / "inputs"
    assert clients[0].datasets.register("signed", [inputs / "north.csv"]).signed

    (inputs / "north.csv.sig").copy_into(tmp_path)
    (tmp_path / "north.csv").write_text((inputs / "north.csv").read_text().replace("27.26", "7.26"))
    with pytest.raises(FedledgerError, match="sign"):
        clients[0].datasets.register("altered", [tmp_path / "north.csv"])


def test_released_agreement_refuses_only_rounds_with_new_disclosures(clients):
    round_count = clients[0].agreements.get(1).rounds
    for family in ("boosted_trees", "random_forest", "decision_tree"):
        with pytest.raises(FedledgerError, match="`fedledger agreement amend 1`"):
            scenarios.train_version(clients[1], 1, family=family)
    with pytest.raises(FedledgerError, match="--membership-visible"):
        scenarios.train_version(clients[1], 1, family="logistic_regression")
    assert clients[0].agreements.get(1).rounds == round_count

    assert scenarios.train_version(clients[1], 1, family="naive_bayes").version
    assert scenarios.train_version(clients[1], 1, mode="averaged", parameters={"trees": 2}).version


def test_released_contract_publishes_and_promotes_new_version(processes, clients, tmp_path):
    request = AgreementRequest(amends=1, max_rounds_on_same_rows=1000)
    amendment = clients[1].agreements.propose(request)
    assert "+The hub and any one participant" in clients[0].agreements.difference(amendment.id)
    for client in clients:
        client.agreements.sign(amendment.id, "transactions")
    version_count = len(clients[0].models.versions("fraud"))
    published = scenarios.train_version(clients[1], amendment.id, parameters={"trees": 4})
    assert published.version == version_count + 1
    assert published.roster == list(BANKS)

    scenarios.promote_version(clients, published.version)
    wait_until(lambda: clients[2].serving.get("fraud").version == published.version, "serving")
    payment = json.loads((processes.directory / "inputs" / "next_payment.json").read_text())
    assert clients[2].scoring.score([payment]).digest == published.digest
    assert clients[0].serving.get("fraud").version == 1  # The stored pin still holds.

    (tmp_path / "evidence.zip").write_bytes(clients[0].models.evidence("fraud"))
    report = json.loads(run_command("verify", tmp_path / "evidence.zip", "--json"))
    assert [decision["champion"] for decision in report["decisions"]] == [
        1,
        2,
        1,
        published.version,
    ]


def test_spent_privacy_budget_is_not_refunded(clients):
    assert clients[0].agreements.get(2).budget_spent == 0.5
    with pytest.raises(FedledgerError, match="budget"):
        scenarios.train_version(clients[0], 2, budget=0.6)


def test_stored_row_fingerprints_reject_nearly_identical_rows(processes, clients):
    # Without its late labels, the file differs from the rows of the stored rounds in two rows.
    for bank, client in zip(BANKS, clients, strict=True):
        client.datasets.register("similar", [processes.directory / "inputs" / f"{bank}.csv"])
    agreement_id = scenarios.create_agreement(
        clients, processes.directory, "similar", "similar", max_rounds_on_same_rows=1000
    )
    with pytest.raises(FedledgerError, match=r"no data.*in only 2 rows"):
        scenarios.train_version(clients[0], agreement_id)


def test_released_rounds_count_towards_round_limit(processes, clients):
    agreement_id = scenarios.create_agreement(
        clients, processes.directory, "limited", "transactions", max_rounds_on_same_rows=10
    )
    with pytest.raises(FedledgerError, match="max_rounds_on_same_rows"):
        scenarios.train_version(clients[0], agreement_id)


# The release chose joint trees' splits from opened histograms, so those digests have changed.
@pytest.mark.parametrize(
    "name",
    sorted(
        DIGEST_CASES.keys() - {"boosted_trees-joint", "random_forest-joint", "decision_tree-joint"}
    ),
)
def test_noiseless_round_gives_released_digest(name, clients, noiseless_agreement_id):
    case = DIGEST_CASES[name]
    published = scenarios.train_version(clients[0], noiseless_agreement_id, **case["plan"])
    assert published.digest == case["digest"]


def test_backup_restores_against_chain_rebuilt_from_its_journal(tmp_path):
    extract_archive(tmp_path)
    shutil.rmtree(tmp_path / "north")
    (tmp_path / "chain" / "snapshot.sqlite").unlink()
    admin_token = (extract_archive(tmp_path / "original") / "north" / "admin.token").read_text()
    options = ["--dir", "north", "--password-file", "north.password", "--keep-tokens"]
    run_command("node", "restore", "north.backup", *options, cwd=tmp_path)
    (tmp_path / "north" / "admin.token").write_text(admin_token)

    with ConsortiumProcesses(tmp_path) as processes:
        processes.start_services("chain", "hub", "north")
        assert find_response_differences(processes) == []
        decision = scenarios.score_next_payment(processes.create_client("north"), tmp_path)
        released = read_expected(processes)["next_decision"]
        assert decision.id > released.pop("id")  # A restore skips the ids that may have been used.
        assert list(find_differences(released, decision.model_dump(mode="json"))) == []
