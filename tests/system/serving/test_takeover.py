"""The checks that a version passes before it replaces the served one, and failed changes."""

import logging
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from fedledger_node.features.task import Task
from fedledger_node.schemas.scoring import ScoringSettings
from fedledger_node.serving import traffic
from fedledger_node.serving.thresholds import ReferenceScores, translate_threshold
from fedledger_node.storage import node_database
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.version_tables import (
    ChampionHistory,
    ChampionRepository,
    ServingHistoryRepository,
)
from fedledger_registry.errors import ConflictError, InvalidInputError
from tests.system.serving.in_process import InProcessBank, train_model_file
from tests.system.serving.inputs import (
    SENT_COLUMN,
    UNSENT_COLUMN,
    create_task,
    get_all_payments,
    get_payment,
    get_rows,
)

MODEL = "fraud"
DAY = 86_400


@pytest.fixture
def bank(tmp_path):
    """A bank that has answered a payment with version 1."""
    with InProcessBank(tmp_path) as bank:
        promote(bank, bank.publish(MODEL))
        bank.score([get_payment()])
        yield bank


def promote(bank, number):
    bank.pass_vote(MODEL, "promote", number)
    return bank.serving.get(MODEL)


def promote_trained(bank, task, **parameters):
    content = train_model_file(task, get_rows(), **{"trees": 10} | parameters)
    return promote(bank, bank.publish_file(MODEL, content))


def assert_waiting(bank, reason, text):
    status = bank.serving.get(MODEL)
    (waiting,) = status.waiting
    assert (status.version, waiting.version, waiting.reason) == (1, 2, reason)
    assert text in waiting.detail


def test_new_column_is_relied_on_after_every_payment_has_had_it_for_a_week(bank, monkeypatch):
    promote(bank, bank.publish(MODEL, UNSENT_COLUMN))
    assert_waiting(bank, "payments", f"'{UNSENT_COLUMN}', which this bank's payments lack")
    wide_payment = get_payment() | {UNSENT_COLUMN: None}
    bank.score([wide_payment])
    assert_waiting(bank, "payments", "a payment of the last 7 days lacked")
    assert bank.serving.accept(MODEL, 2, dry_run=True).version == 2

    bank.restart()
    monkeypatch.setattr(traffic, "time", SimpleNamespace(time=lambda: time.time() + 8 * DAY))
    bank.score([wide_payment])
    assert bank.serving.get(MODEL).version == 2


def test_one_sender_without_the_column_blocks_until_an_approver_forces_it(bank):
    bank.score([get_payment(), get_payment() | {UNSENT_COLUMN: 1}])
    promote(bank, bank.publish(MODEL, UNSENT_COLUMN))
    with pytest.raises(ConflictError, match="set force"):
        bank.serving.accept(MODEL, 2)
    status = bank.serving.accept(MODEL, 2, force=True)
    assert (status.version, status.pinned) == (2, None) and UNSENT_COLUMN in status.warnings[0]
    with pytest.raises(InvalidInputError, match=UNSENT_COLUMN):
        bank.score([get_payment()])
    assert bank.serving.roll_back(MODEL, 2).version == bank.score([get_payment()]).version == 1


def test_unreadable_value_blocks_and_is_neither_stored_nor_shown(bank):
    bank.score([get_payment() | {SENT_COLUMN: "confidential"}])
    status = promote(bank, bank.publish(MODEL, SENT_COLUMN))
    assert_waiting(bank, "payments", "cannot read one of this bank's recent payments")
    bank.restart()
    assert_waiting(bank, "payments", "No payment has arrived since the node's start")
    assert "confidential" not in status.waiting[0].detail
    for path in filter(lambda path: path.is_file(), bank.directory.path.rglob("*")):
        assert b"confidential" not in path.read_bytes()


def test_decisions_from_before_keys_were_recorded_count_as_payments(bank):
    bank.services.traffic.flush()
    bank.database.execute("DELETE FROM payment_keys")
    number = bank.publish(MODEL, UNSENT_COLUMN)
    bank.restart(lambda: bank.pass_vote(MODEL, "promote", number))
    assert_waiting(bank, "payments", "No payment has arrived")
    bank.score([get_payment()])
    assert_waiting(bank, "payments", "payments lack")


def test_version_waits_for_its_file(bank):
    content = train_model_file(create_task(), get_rows(), trees=2)
    promote(bank, bank.publish_file(MODEL, content, is_held=False))
    assert_waiting(bank, "file", "has no file at this node")
    bank.versions.save_file(content)
    assert bank.serving.get(MODEL).version == 2


def test_new_history_key_waits_for_a_recent_data_set(bank, monkeypatch):
    document = create_task().to_document()
    step = {"step": "history", "name": "shop", "by": ["category"], "statistics": ["count"]}
    document["steps"] = [*document["steps"], step | {"windows": ["1d"]}]
    document["features"] = [*document["features"], "shop_count_1d"]
    with monkeypatch.context() as patch:
        later = time.time() + 2 * DAY
        patch.setattr(bank.services.traffic, "find_last_decision_time", lambda _: later)
        promote_trained(bank, Task.model_validate(document))
        assert_waiting(bank, "history", "by 'category' would lack the payments since")
    bank.register("reversed")
    assert bank.serving.get(MODEL).version == 2


def test_version_waits_while_its_alert_rate_is_unknown(bank):
    bank.register_rows(get_rows().drop(SENT_COLUMN))
    task = Task(label="is_fraud", columns={SENT_COLUMN: "number"}, features=[SENT_COLUMN])
    promote_trained(bank, task)
    assert_waiting(bank, "threshold", "alert rate at the threshold 0.5 is unknown")
    assert bank.serving.accept(MODEL, 2, threshold=0.7).threshold == 0.7
    bank.restart()
    response = bank.score([get_payment()])
    assert (response.version, response.threshold) == (2, 0.7)


def test_manual_threshold_is_translated_and_outdates_earlier_equivalents(bank):
    def count_alerts(card_prefix):
        results = bank.score(get_all_payments(card_prefix)).results
        return sum(result.decision == "alert" for result in results)

    def set_threshold(threshold):
        bank.services.deployments.update_settings(MODEL, ScoringSettings(threshold=threshold))

    set_threshold(0.2)
    first_alert_count = count_alerts("first-")
    assert promote_trained(bank, create_task(), trees=30, class_weight="balanced").threshold > 0.5
    assert count_alerts("second-") == pytest.approx(first_alert_count, rel=0.1)
    entry = bank.audit.list_entries()[0]
    assert (entry.person, entry.action) == ("the node", "serve")
    assert "version 2 at the threshold 0." in entry.detail
    assert bank.serving.roll_back(MODEL, 2, dry_run=True).threshold == 0.2
    set_threshold(0.5)
    assert bank.serving.roll_back(MODEL, 2).threshold < 0.2


@pytest.mark.parametrize(
    ("old_alert_count", "new_alert_count", "expected_count"),
    [(100, 105, 105), (100, 500, 100), (100, 20, 100), (0, 40, 40), (0, 500, 50), (5, 0, 5)],
)
def test_translated_threshold_gives_the_expected_alert_count(
    old_alert_count, new_alert_count, expected_count
):
    def create_scores(alert_count):
        passes, alerts = (
            np.linspace(0.01, 0.49, 2000 - alert_count),
            np.linspace(0.5, 1, alert_count),
        )
        return ReferenceScores(np.concatenate([passes, alerts]), fraud_count=50)

    new = create_scores(new_alert_count)
    threshold = translate_threshold(0.5, create_scores(old_alert_count), new)
    assert (new.scores >= threshold).sum() == expected_count
    assert (threshold == 0.5) == (expected_count == new_alert_count)


def test_unusable_registration_changes_no_score_even_after_a_restart(bank):
    expected_score = bank.score([get_payment()]).results[0].score
    bank.register("broken")
    bank.restart()
    assert bank.score([get_payment()]).results[0].score == expected_score
    assert "cannot use the newest snapshot" in bank.serving.get(MODEL).warnings[0]
    bank.register_rows(get_rows().filter(pl.col("amount") > 1))
    assert not bank.serving.get(MODEL).warnings


def test_revoking_every_version_is_logged_as_an_error(bank, caplog):
    bank.pass_vote(MODEL, "revoke", 1)
    assert bank.serving.get(MODEL).revoked
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "Version 1 is revoked" in record.getMessage()
    bank.restart()
    assert bank.score([get_payment()]).version == 1


def test_suspended_bank_keeps_its_version_and_reports_the_revocation(bank):
    promote(bank, bank.publish(MODEL))
    bank.suspend()
    bank.pass_vote(MODEL, "revoke", 2)
    status = bank.serving.get(MODEL)
    assert (status.version, status.revoked) == (2, True)


def test_failed_change_leaves_version_threshold_and_choices_unchanged(bank, monkeypatch):
    before = promote_trained(bank, create_task(), class_weight="balanced")
    with pytest.raises(ConflictError, match=r"would serve version 1.*expects version 2"):
        bank.serving.roll_back(MODEL, 2, expect=2)
    with pytest.raises(ConflictError, match="serves version 2 of 'fraud', not version 1"):
        bank.serving.roll_back(MODEL, 1)

    def fail_to_write(*_):
        raise sqlite3.OperationalError("disk I/O error")

    with monkeypatch.context() as patch:
        patch.setattr(ServingHistoryRepository, "add", fail_to_write)
        with pytest.raises(sqlite3.OperationalError):
            bank.serving.roll_back(MODEL, 2)
    assert bank.serving.get(MODEL) == before
    bank.restart()
    assert bank.serving.get(MODEL) == before


def test_migration_keeps_champion_histories(tmp_path, monkeypatch):
    directory = NodeDirectory(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(node_database, "MIGRATIONS", node_database.MIGRATIONS[:1])
        with closing(node_database.NodeDatabase(directory, "ab" * 32)) as database:
            database.execute("INSERT INTO champions VALUES ('a', '[1, 3, 2]'), ('b', '[]')")
    with closing(node_database.NodeDatabase(directory, "ab" * 32)) as database:
        champions = ChampionRepository(database)
        assert champions.get_history("a") == ChampionHistory(2, (3, 1))
        assert champions.get_history("b") == ChampionHistory()
