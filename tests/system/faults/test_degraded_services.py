"""Dropped connections, an offline bank, failed training, full disks and a hub without its store."""

import shutil
import signal
from contextlib import suppress

import polars as pl
import psutil
import pytest

from fedledger_registry.errors import ConflictError, ForbiddenError, NotFoundError, UnavailableError
from tests.support.disk import limit_file_size
from tests.support.waiting import wait_until
from tests.system.faults.harness import ROSTER


def test_suspended_bank_reconnects_after_idle_connections_are_dropped(harness):
    round_id = harness.run_round_until_step("bank-2", 6)
    process = psutil.Process(harness.get_pid("bank-2"))
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    harness.taps["bank-2"].release()
    harness.wait_until_sent(round_id, 7, ["bank-1", "bank-3"])
    for tap in harness.taps.values():
        tap.drop_connections()
    wait_until(lambda: len(harness.taps["bank-1"].vectors[round_id, 7]) > 1)
    process.send_signal(signal.SIGCONT)
    assert harness.finish_round(round_id).roster == ROSTER


@pytest.mark.slow
def test_offline_bank_is_named_at_deadline_and_erases_its_journal_on_restart(harness):
    # After this round, the next one needs no sign-in and no data preparation.
    harness.finish_round(harness.propose_round())
    round_id = harness.run_round_until_step("bank-2", 1, seconds=45)
    harness.kill("bank-2")
    rounds = harness.clients["bank-1"].rounds
    assert "no vector from bank-2." in wait_until(lambda: rounds.get(round_id).error)
    with pytest.raises(ConflictError, match=r"deadline passed.*bank-2"):
        rounds.follow(round_id)
    harness.restart("bank-2")
    wait_until(lambda: not harness.list_journal_ids())


def test_all_zero_weights_abort_round_and_keep_champion(harness, tmp_path):
    plan = {"family": "logistic_regression", "mode": "averaged", "parameters": {}}
    agreement_id = harness.create_roster_agreement(
        families=["logistic_regression"], modes=["averaged"]
    )
    model = harness.finish_round(harness.propose_round(agreement_id, **plan)).model
    path = tmp_path / "single-class.parquet"
    for name, table in zip(ROSTER, harness.simulation.later, strict=True):
        client = harness.clients[name]
        if name != "bank-1":
            client.models.promote(model, 1)
        table.with_columns(is_fraud=pl.lit(int(name == "bank-1"))).write_parquet(path)
        client.datasets.register("single-class", [path])
        client.agreements.sign(agreement_id, "single-class")

    round_id = harness.propose_round(agreement_id, **plan)
    with pytest.raises(ConflictError, match="training failed"):
        client.rounds.follow(round_id)
    wait_until(lambda: round_id not in harness.list_journal_ids())
    errors = [str(harness.clients[name].rounds.get(round_id).error) for name in ROSTER]
    assert "all weights are zero" in " ".join(errors)
    assert [version.number for version in client.models.versions(model)] == [1]
    assert client.models.champion(model).number == 1


def test_node_reports_full_disk_and_continues_once_space_is_free(harness):
    client = harness.clients["bank-2"]
    first_id = harness.run_round_until_step("bank-2", 6)
    with limit_file_size(harness.get_pid("bank-2")):
        harness.taps["bank-2"].release()
        with pytest.raises(UnavailableError, match=r"disk that holds .*bank-2 is full"):
            client.agreements.sign(1, "rows")
        with pytest.raises(UnavailableError, match="is full"):
            client.datasets.register("more", [harness.directory / "rows.parquet"])
        second_id = harness.propose_round()
        wait_until(lambda: harness.ledger.sync().get_round(second_id).joins)
        assert client.rounds.get(first_id).status == "training"
        assert client.rounds.get(second_id).status == "joining"
        # A vector that is not in the journal is not sent.
        assert (first_id, 7) not in harness.taps["bank-2"].vectors
    assert harness.finish_round(first_id).version != harness.finish_round(second_id).version
    client.agreements.sign(1, "rows")
    assert "had no space for" in "".join(entry.detail for entry in client.access.audit())


def test_hub_with_full_disk_aggregates_and_receives_version_later(harness):
    with limit_file_size(harness.get_pid("hub")):
        published = harness.finish_round(harness.propose_round())
        with pytest.raises(UnavailableError, match=r"full|too large"):
            harness.clients["bank-1"].models.push(published.model, published.version)
    models = harness.clients["bank-4"].models
    wait_until(lambda: models.version(published.model, published.version).held)


def test_members_upload_artifacts_to_emptied_hub_without_first_bank(harness):
    task = harness.simulation.task.model_copy(update={"category_key": "1" * 64}).to_toml()
    restricted_agreement_id = harness.create_roster_agreement(task=task)
    restricted_digest = harness.finish_round(harness.propose_round(restricted_agreement_id)).digest
    shared_digest = harness.finish_round(harness.propose_round()).digest
    state = harness.ledger.sync()
    task_digests = {state.policy(agreement_id).task for agreement_id in state.agreements}
    harness.kill("bank-1")
    harness.kill("hub")
    shutil.rmtree(harness.directory / "hub")
    harness.restart("hub")

    with harness.create_hub_client(1) as participant, harness.create_hub_client(4) as outsider:

        def try_pull(digest):
            with suppress(NotFoundError):
                return participant.pull(digest)
            return None

        for digest in (restricted_digest, shared_digest, *task_digests):
            wait_until(lambda digest=digest: try_pull(digest))
        assert len(task_digests) > 1
        assert outsider.pull(shared_digest)
        with pytest.raises(ForbiddenError, match="not a recipient"):
            outsider.pull(restricted_digest)
    harness.restart("bank-1")
