"""When the node prepares a snapshot ahead of a round."""

from unittest.mock import MagicMock

from fedledger_node.rounds.preloading import SnapshotPreloader
from fedledger_node.storage.training_tables import RowSelection
from fedledger_registry.replay.entries import AgreementStatus


def test_only_new_snapshot_of_agreement_in_force_is_prepared():
    ledger, datasets, agreements, rounds = (MagicMock(change_count=0) for _ in range(4))
    ledger.state.rounds = {1: None}
    agreement = ledger.state.get_agreement.return_value
    agreement.participants = {1, 2, 3}
    rounds.list_selections_newest_first.return_value = [(1, RowSelection("used", 0.2, None))]
    preloader = SnapshotPreloader(ledger, datasets, agreements, rounds)

    for digest, status, expected_call_count in [
        ("used", AgreementStatus.IN_FORCE, 0),
        ("new", AgreementStatus.IN_FORCE, 1),
        ("newer", AgreementStatus.WITHDRAWN, 1),
    ]:
        datasets.change_count += 1
        datasets.get_newest_snapshot.return_value.digest = digest
        agreement.get_status.return_value = status
        for _ in range(2):
            preloader.preload_if_changed()
        assert datasets.preload.call_count == expected_call_count
