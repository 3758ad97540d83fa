"""The decision log's retention, its crash recovery and its key."""

import time
from contextlib import closing

import numpy as np
import pytest

from fedledger_node.serving import decisions
from fedledger_node.serving.decisions import RetentionPolicy
from fedledger_node.serving.event_store import EventStore
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.scoring_store import MIGRATIONS, ScoringStore, load_scoring_key
from fedledger_node.storage.scoring_tables import (
    DecisionRepository,
    EventRepository,
    LabelRepository,
    erase_cards,
)
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.storage.database import open_database

SECONDS_PER_DAY = 86_400


@pytest.fixture
def directory(tmp_path):
    return NodeDirectory(tmp_path)


@pytest.fixture
def store(directory):
    with closing(ScoringStore(directory)) as store:
        yield store


def make_decision_row(decision_id, logged_at=0.0, model="model", pseudonym=b"pseudonym"):
    return (decision_id, logged_at, model, 1, pseudonym, None, None, 0.1, 0.5, *[None] * 3, b"x")


def log_labelled_decision(store, model, pseudonym, days_ago):
    logged_at = time.time() - days_ago * SECONDS_PER_DAY
    with store.lock:
        store.append([make_decision_row(store.next_id, logged_at, model, pseudonym)], [])
    LabelRepository(store).add(pseudonym, known_at=0, is_fraud=True)


def list_pseudonyms(store, table):
    with store.open_reader() as connection:
        sql = f"SELECT token FROM {table} WHERE length(token) ORDER BY 1"
        return [row[0] for row in connection.execute(sql)]


def run_retention(store, keep_days, clock_offset_days=0):
    def get_time():
        return time.time() + clock_offset_days * SECONDS_PER_DAY

    retention = RetentionPolicy(DecisionRepository(store), lambda: keep_days, get_time)
    for _ in range(50):
        retention.prune_batch()


def log_daily_decisions(store, days_ago):
    """Log a decision of a model without a retention period on each of `days_ago`."""
    for days in days_ago:
        with store.lock:
            logged_at = time.time() - days * SECONDS_PER_DAY
            store.append([make_decision_row(store.next_id, logged_at, "daily", b"")], [])


def test_retention_is_per_model_and_deletes_a_label_with_its_last_decision(store, monkeypatch):
    monkeypatch.setattr(decisions, "_RETENTION_BATCH_SIZE", 2)
    log_labelled_decision(store, "long", b"a", 101)
    log_labelled_decision(store, "long", b"b", 99)
    log_labelled_decision(store, "unknown", b"c", 99)
    log_labelled_decision(store, "short", b"d", 40)
    log_labelled_decision(store, "short", b"e", 31)
    log_labelled_decision(store, "short", b"e", 29)
    log_daily_decisions(store, range(28, 0, -1))
    log_labelled_decision(store, "short", b"f", 0)
    run_retention(store, {"short": 30, "long": 100})
    expected = [b"b", b"c", b"e", b"f"]
    assert list_pseudonyms(store, "decisions") == list_pseudonyms(store, "labels") == expected


def test_retention_measures_age_from_the_newest_decision(store):
    log_labelled_decision(store, "short", b"a", 1_010)
    log_labelled_decision(store, "short", b"b", 1_000)
    run_retention(store, {"short": 30})
    assert list_pseudonyms(store, "decisions") == [b"a", b"b"]


@pytest.mark.parametrize("jump_days", [[3_650], [40], [3_650, 3_651, 7_300], [-3_650]])
def test_decision_log_survives_a_clock_jump(store, jump_days):
    log_labelled_decision(store, "short", b"a", 20)
    log_daily_decisions(store, range(19, 0, -1))
    for days in jump_days:
        log_labelled_decision(store, "short", b"b", -days)
    run_retention(store, {"short": 30}, clock_offset_days=jump_days[-1])
    log_labelled_decision(store, "short", b"c", 0)  # The clock has been corrected.
    run_retention(store, {"short": 30})
    assert list_pseudonyms(store, "decisions") == [b"a", *[b"b"] * len(jump_days), b"c"]


def test_retention_logs_a_gap_and_counts_it_after_two_weeks_of_decisions(store, caplog):
    caplog.set_level("INFO")
    log_labelled_decision(store, "short", b"a", 100)
    log_daily_decisions(store, range(30, 25, -1))
    run_retention(store, {"short": 30})
    assert list_pseudonyms(store, "decisions") == [b"a"]
    assert "jumps ahead by 70 days" in caplog.text

    log_daily_decisions(store, range(25, -1, -1))
    run_retention(store, {"short": 30})
    assert list_pseudonyms(store, "decisions") == []
    assert "Deleted 1 decisions" in caplog.text


@pytest.mark.parametrize("clock_error_days", [3_650, -3_650])
def test_decisions_under_a_wrong_clock_displace_no_day_of_the_daily_counts(store, clock_error_days):
    days_ago = [2, 1, *[-clock_error_days] * 5, 0]
    for index, days in enumerate(days_ago):
        log_labelled_decision(store, "model", bytes([index]), days)
    now = time.time()
    days = DecisionRepository(store).count_by_day("model", now, 3, by_transaction_time=False)
    assert [now // SECONDS_PER_DAY - day for day, _ in days] == [0, 1, 2]


def test_journal_with_a_truncated_line_is_recovered_after_a_crash(directory):
    crashed_store = ScoringStore(directory)
    crashed_store.append([make_decision_row(1)], [(9, b"key", 1.0, np.nan, np.inf, np.inf, 5.0)])
    (journal,) = directory.list_scoring_journals().values()
    with journal.open("ab") as file:
        file.write(b'\n[[[2,0.0,"mod')
    crashed_store.append([make_decision_row(2)], [])

    with closing(ScoringStore(directory)) as store:
        with store.open_reader() as connection:
            rows = connection.execute("SELECT * FROM decisions").fetchall()
        assert rows == [make_decision_row(1), make_decision_row(2)]
        events = EventStore("model", 9, EventRepository(store), store.lock).events_by_key[b"key"]
        np.testing.assert_array_equal(events, [[1, np.nan, np.inf, np.inf, 5]])
        assert store.next_id > 1000 and not journal.exists()


def test_ids_skipped_after_a_crash_stay_skipped_after_a_restart_without_decisions(directory):
    directory.scoring.mkdir()
    (directory.scoring / f"journal-{7:020}").write_bytes(b"fedledger journal 1")
    with closing(ScoringStore(directory)) as store:
        id_after_skip = store.next_id
    with closing(ScoringStore(directory)) as store:
        assert store.next_id >= id_after_skip > 1_000_000


def test_events_of_format_1_are_migrated_and_can_be_archived_and_erased(directory):
    event = (1.0, 2.0, np.inf, np.inf, 5)
    with (
        closing(open_database(directory.scoring_database, MIGRATIONS[:1])) as connection,
        connection,
    ):
        sql = """INSERT INTO events (timeline, key, time, value, since, until, mark)
            VALUES (9, ?, ?, ?, ?, ?, ?)"""
        connection.execute(sql, (b"card", *event))
    time_ranges = {b"card": (0.0, 2.0)}
    with closing(ScoringStore(directory)) as store:
        events = EventRepository(store)
        assert list(events.iterate_by_key(9)) == [(b"card", [event])]
        events.archive(9, [(5, b"card")])
        assert not list(events.iterate_by_key(9))
        assert events.read_archived(9, time_ranges) == {b"card": [event]}
    assert erase_cards(directory, [b"card"], len).event_count == 1
    with closing(ScoringStore(directory)) as store:
        assert EventRepository(store).read_archived(9, time_ranges) == {b"card": []}


def test_missing_key_of_an_existing_log_is_not_regenerated(directory):
    directory.scoring.mkdir()
    with pytest.raises(InvalidInputError, match="Restore it"):
        load_scoring_key(directory)
