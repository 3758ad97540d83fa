"""Preparing a new snapshot before the next round needs it."""

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.datasets.service import DatasetService
from fedledger_node.storage.training_tables import RoundRepository
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import AgreementStatus


class SnapshotPreloader:
    """Prepares the newest rows for the agreement of the bank's last round, when they change.

    The chain records the time of each join. A bank that prepared its rows only after the proposal
    would join late exactly when its data had changed.
    """

    def __init__(
        self,
        ledger: Ledger,
        datasets: DatasetService,
        agreements: AgreementStore,
        rounds: RoundRepository,
    ) -> None:
        self._ledger = ledger
        self._datasets = datasets
        self._agreements = agreements
        self._rounds = rounds
        self._seen_change_count = datasets.change_count

    def preload_if_changed(self) -> None:
        """Prepare the newest snapshot, if a data set has changed since the previous call.

        Raises:
            InvalidInputError: The rows do not match the agreement's task.
        """
        change_count = self._datasets.change_count
        if change_count == self._seen_change_count:
            return
        self._seen_change_count = change_count
        state = self._ledger.state
        selections = self._rounds.list_selections_newest_first()
        if not selections or selections[0][0] > len(state.rounds):
            return
        round_id, selection = selections[0]
        agreement = state.get_agreement(state.get_round(round_id).agreement)
        signed = self._agreements.find_signed(agreement.id)
        if (
            signed
            and len(agreement.participants) > 1
            and agreement.get_status(self._ledger.get_time()) is AgreementStatus.IN_FORCE
            and self._datasets.get_newest_snapshot(signed.dataset).digest
            != selection.snapshot_digest
        ):
            self._datasets.preload(
                signed.dataset, signed.task, signed.holdout_fraction, signed.policy
            )
