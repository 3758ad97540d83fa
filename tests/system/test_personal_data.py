"""Train on raw personal data, and search every byte that the nodes send, log or publish."""

import subprocess
from contextlib import ExitStack

import polars as pl
import pytest

from fedledger import AgreementRequest, Client, RoundRequest
from fedledger_node.data.splits import partition_table
from fedledger_node.features.task_inference import infer_task
from fedledger_registry.identity import save_identity
from tests.node.features.personal_rows import simulate_sparkov_rows
from tests.support.chain import run_test_chain
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.hub import run_test_hub
from tests.support.serving import Proxy


def list_secret_encodings(table):
    """Return names, streets, birth dates, merchants and card numbers, as text, hex and int64."""
    personal_columns = table.select(
        pl.format("{} {}", "first", "last"), "street", "dob", "merchant"
    )
    texts = {text for column in personal_columns for text in column}
    texts |= {name for name in table["last"] if len(name) > 7} | set(map(str, table["cc_num"]))
    encodings = {text.lower().encode() for text in texts}
    encodings |= {text.encode().hex().encode() for text in texts}
    integers = {
        card.to_bytes(8, order) for card in set(table["cc_num"]) for order in ("little", "big")
    }
    return encodings | {encoded.lower() for encoded in integers}


def find_leaks(content, secrets):
    # Polars' multi-pattern search works on text only, so the bytes are hex-encoded.
    haystack = pl.Series([bytes(content).lower().hex()])
    return haystack.str.extract_many([secret.hex() for secret in secrets])[0].to_list()


@pytest.fixture(params=["simulated", "public"])
def table(request, public_data):
    if request.param == "public":
        return pl.read_parquet(public_data("sparkov_train.parquet")).head(60_000)
    return simulate_sparkov_rows()


def test_no_personal_value_reaches_hub_chain_logs_or_model(table, tmp_path, capfd):
    task, _ = infer_task(table, "is_fraud", "trans_date_trans_time", "cc_num")
    (password := tmp_path / "password").write_text("a long password")

    with ExitStack() as stack:
        banks = stack.enter_context(run_test_chain(tmp_path / "chain")).deploy_consortium(3)
        hub = stack.enter_context(run_test_hub(banks, tmp_path / "hub"))
        proxy = stack.enter_context(Proxy())
        log = stack.enter_context((tmp_path / "log").open("w"))
        nodes = []
        for index, identity in enumerate(banks.members):
            node_directory = tmp_path / f"bank-{index}"
            save_identity(node_directory / "keystore.json", identity, password.read_text())
            banks.consortium.model_copy(update={"hub_url": hub.url}).save(
                node_directory / "consortium.json"
            )
            options = ["--dir", node_directory, "--password-file", password, "--proxy", proxy.url]
            command = [FEDLEDGER_EXECUTABLE, "node", "--port", "0", *options]
            node = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
            )
            stack.callback(node.terminate)
            nodes.append((node, node_directory / "admin.token"))
        clients = [
            Client(node.stdout.readline().split()[-1].decode(), token) for node, token in nodes
        ]

        clients[0].agreements.propose(AgreementRequest(model="fraud", task=task.to_toml()))
        for client, rows in zip(clients, partition_table(table, 3, "cc_num"), strict=True):
            rows.write_csv(tmp_path / "rows.csv")
            client.datasets.register("rows", [tmp_path / "rows.csv"])
            client.agreements.sign(1, "rows")
        request = RoundRequest(agreement=1, parameters={"trees": 10})
        clients[0].rounds.follow(clients[0].rounds.propose(request).id)
        model = clients[1].models.download("fraud", 1)

    secrets = list_secret_encodings(table)
    sent = b"".join(proxy.sent)
    logs = (tmp_path / "log").read_bytes() + "".join(capfd.readouterr()).encode()
    assert b"/sum?" in sent and b"eth_sendRawTransaction" in sent and b"/v1/artifacts/" in sent
    # Positive control: the search finds the secrets in the last bank's own file.
    assert len(set(find_leaks((tmp_path / "rows.csv").read_bytes(), secrets))) > 1000
    for content in (sent, logs, model):
        assert not find_leaks(content, secrets)
