"""Exporting evidence: build the files, collect a majority's seals, and pack the archive."""

from collections.abc import Iterable
from contextlib import suppress

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.evidence.archive import (
    EvidenceManifest,
    build_policy_files,
    encode_records,
    encode_signed_statements,
    pack_archive,
)
from fedledger_registry.identity import Signer
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Genesis
from fedledger_registry.ledger.follower import LedgerTimeoutError
from fedledger_registry.replay.rules.membership import MAX_CLOCK_SKEW
from fedledger_registry.replay.state import State, get_statement_count
from fedledger_registry.statements.kinds import Seal
from fedledger_registry.statements.signed import SignedStatement
from fedledger_registry.storage.evidence_files import (
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    SEAL_FILE,
    STATEMENTS_FILE,
    get_model_file_name,
)

SEAL_REQUEST_SECONDS = 3600
"""The seconds for which members respond to a seal request."""


class EvidenceDraft:
    """Evidence that has not been sealed yet. It performs no I/O."""

    def __init__(
        self, genesis: Genesis, state: State, date: int, models: Iterable[bytes], card: str
    ) -> None:
        """Build every file except the seal.

        Args:
            genesis: The consortium's genesis parameters.
            state: The ledger state to export.
            date: A Unix time at which the head of `state` was the ledger's current head.
            models: The model files to include.
            card: The model card, in Markdown.

        Raises:
            InvalidInputError: A model file is not a version in `state`.
        """
        models_by_digest = {compute_sha256(model): model for model in models}
        version_digests = {version.digest for version in state.versions.values()}
        if unknown := models_by_digest.keys() - version_digests:
            raise InvalidInputError(f"No version on the ledger has the digest {min(unknown)}.")
        files = {
            STATEMENTS_FILE: encode_records(state.records),
            MODEL_CARD_FILE: card.encode(),
            **build_policy_files(state),
            **{get_model_file_name(digest): model for digest, model in models_by_digest.items()},
        }
        digests = {name: compute_sha256(content) for name, content in files.items()}
        manifest = EvidenceManifest(consortium=genesis, head=state.head, files=digests).to_bytes()
        self._state = state
        self._files = files | {MANIFEST_FILE: manifest}
        self.seal = Seal(state.head, date, compute_sha256(manifest))
        """The statement that a majority of the members must submit."""

    def is_sealed(self, later_state: State) -> bool:
        """Return whether `later_state` holds a majority's signatures of `self.seal`."""
        return len(self._get_signatures(later_state)) >= self._state.majority

    def export(self, later_state: State) -> bytes:
        """Return the evidence archive, with the seal signatures from `later_state`.

        Raises:
            ConflictError: Fewer than a majority have signed. The remedy names those who have not.
        """
        signatures = self._get_signatures(later_state)
        quorum = self._state.majority
        if len(signatures) < quorum:
            missing_names = ", ".join(
                self._state.get_member_names(self._state.active_member_ids - signatures.keys())
            )
            raise ConflictError(
                f"The evidence has {len(signatures)} of the {quorum} seals that it needs.",
                f"Check that the nodes of these members are running: {missing_names}.",
            )
        seal_content = encode_signed_statements(list(signatures.values())[:quorum])
        return pack_archive(self._files | {SEAL_FILE: seal_content})

    def _get_signatures(self, later_state: State) -> dict[int, SignedStatement]:
        """Return the seal's signatures by keys that were active in the exported state."""
        return {
            member_id: record.signed
            for member_id, record in sorted(later_state.seals.get(self.seal, {}).items())
            if member_id in self._state.active_member_ids
            and self._state.members[member_id].address == record.signed.payload.signer
        }


def export_evidence(
    ledger: Ledger, signer: Signer, models: Iterable[bytes], card: str, timeout: float = 60.0
) -> bytes:
    """Request the other members' seals through the ledger, and build the evidence archive.

    Args:
        ledger: The ledger whose current state is exported.
        signer: The exporting member's signer.
        models: The model files to include.
        card: The model card, in Markdown.
        timeout: The seconds to wait for a majority's seals.

    Returns:
        The content of the ZIP archive.

    Raises:
        InvalidInputError: A model file is not a version on the ledger.
        ConflictError: Fewer than a majority sealed the evidence within `timeout`.
    """
    date = ledger.get_time()  # Read before the sync, so that the state has every earlier statement.
    draft = EvidenceDraft(ledger.consortium.genesis, ledger.sync(), date, models, card)
    ledger.submit(signer, draft.seal)
    with suppress(LedgerTimeoutError):  # `export` raises an error that names the missing members.
        ledger.wait(draft.is_sealed, timeout)
    return draft.export(ledger.state)


def seals_awaiting(state: State, member: int, now: int) -> list[Seal]:
    """List the open seal requests that a member can truthfully sign.

    Args:
        state: The member's own verified state.
        member: The member's id.
        now: The current Unix time.

    Returns:
        The statements to submit, unchanged.
    """
    return [
        seal
        for seal, signers in state.seals.items()
        if now - SEAL_REQUEST_SECONDS < seal.date <= now + MAX_CLOCK_SKEW
        and member not in signers
        and len(signers) < state.majority
        # The head was still current at the seal's date, within the allowed clock skew.
        and state.records[get_statement_count(seal.head)].time >= seal.date - MAX_CLOCK_SKEW
    ]
