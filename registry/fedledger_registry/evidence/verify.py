"""Verifying an evidence archive. The verifier performs no I/O and trusts only signatures."""

from dataclasses import dataclass
from itertools import islice

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import IntegrityError
from fedledger_registry.evidence.archive import (
    EvidenceManifest,
    build_policy_files,
    encode_signed_statements,
    parse_records,
    unpack_archive,
)
from fedledger_registry.ledger.consortium import Genesis
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import replay
from fedledger_registry.statements.kinds import Seal
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.storage.evidence_files import (
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    MODELS_PREFIX,
    SEAL_FILE,
    STATEMENTS_FILE,
    get_model_file_name,
)

_MAX_MANIFEST_BYTES = 4 << 20


@dataclass(frozen=True)
class VerifiedEvidence:
    """The contents of an evidence archive that passed verification."""

    genesis: Genesis
    pinned: bool
    """Whether the caller gave the expected consortium id. If not, anyone could have created it."""
    state: State
    """The ledger state at the sealed head."""
    date: int
    """The seal's date, as a Unix time."""
    sealed_by: tuple[int, ...]
    """The ids of the members who signed the seal."""
    models: frozenset[str]
    """The digests of the model files in the archive."""

    def count_newer_statements(self, live_state: State) -> int:
        """Return the number of statements that `live_state` has after the sealed head.

        Raises:
            IntegrityError: `live_state` does not start with the evidence's statements.
        """
        sealed_count = len(self.state.records)
        has_same_records = live_state.records[:sealed_count] == self.state.records
        if not (has_same_records and live_state.has_head(self.state.head)):
            raise IntegrityError(
                "The chain does not contain the evidence's history.",
                "One of the two was rewritten, or they belong to different consortia.",
            )
        return len(live_state.records) - sealed_count


def verify(evidence: bytes, consortium: str | None = None) -> VerifiedEvidence:
    """Verify an evidence archive.

    Args:
        evidence: The content of the archive, which is untrusted.
        consortium: The expected consortium id, from a trusted source.

    Returns:
        The replayed state, the seal's date and signers, and the digests of the included models.

    Raises:
        IntegrityError: A check failed. The message describes the first failure.
        TooLargeError: The archive exceeds a limit.
        NewerFormatError: A later release wrote the archive.
        InvalidInputError: The manifest does not match its schema.
    """
    # 1. The manifest names the consortium, whose id commits to the founders' keys. It is parsed
    # first because its format version determines which other files must exist.
    files = unpack_archive(evidence)
    _require_files(files, MANIFEST_FILE)
    manifest_content = files.pop(MANIFEST_FILE)
    if len(manifest_content) > _MAX_MANIFEST_BYTES:
        raise IntegrityError(f"The manifest exceeds the limit of {_MAX_MANIFEST_BYTES >> 20} MiB.")
    manifest = EvidenceManifest.from_bytes(manifest_content)
    genesis = manifest.consortium
    if consortium is not None and genesis.id != consortium:
        raise IntegrityError(f"The evidence is from the consortium {genesis.id}, not {consortium}.")

    # 2. Apart from the seal, the files are exactly those that the manifest lists.
    _require_files(files, STATEMENTS_FILE, SEAL_FILE, MODEL_CARD_FILE)
    seal_content = files.pop(SEAL_FILE)
    for name in sorted(files.keys() | manifest.files.keys()):
        if name not in files or compute_sha256(files[name]) != manifest.files.get(name):
            raise IntegrityError(f"The file {name[:100]!a} was changed, added or removed.")

    # 3. Every statement is signed and follows the rules, and they result in the manifest's head.
    records = parse_records(STATEMENTS_FILE, files.pop(STATEMENTS_FILE), genesis.domain)
    state = replay(genesis, records)
    if state.head != manifest.head:
        raise IntegrityError("The statements do not lead to the sealed head.")

    # 4. A majority of the members at that head has signed the head, the date and the manifest.
    date, sealed_by = _verify_seal(seal_content, state, compute_sha256(manifest_content))

    # 5. The remaining files are the policies and the models that the statements refer to.
    del files[MODEL_CARD_FILE]
    model_digests = _verify_models_and_policies(files, state)
    return VerifiedEvidence(genesis, consortium is not None, state, date, sealed_by, model_digests)


def _require_files(files: dict[str, bytes], *names: str) -> None:
    for name in names:
        if name not in files:
            raise IntegrityError(f"The evidence has no {name}.")


def _verify_seal(content: bytes, state: State, manifest_digest: str) -> tuple[int, tuple[int, ...]]:
    """Verify the seal file's `content`, and return the seal's date and its signers' ids."""
    records = parse_records(SEAL_FILE, content, state.domain)
    signatures = [record.signed for record in islice(records, state.majority + 1)]
    seal = signatures[0].payload.statement if signatures else None
    if not isinstance(seal, Seal) or (seal.head, seal.manifest) != (state.head, manifest_digest):
        raise IntegrityError("The seal is not for this head and this manifest.")
    signer_ids = []
    for signed in signatures:
        member = state.find_member_by_address(signed.payload.signer)
        if not (member and member.is_active and is_authentic(signed)):
            raise IntegrityError("The seal contains a signature that is not an active member's.")
        if signed.payload.statement != seal:
            raise IntegrityError("The seal's signatures are for different statements.")
        signer_ids.append(member.id)
    # No signature covers the seal file itself, so only its canonical form is accepted.
    if len(set(signer_ids)) != state.majority:
        raise IntegrityError(f"The seal needs the signatures of exactly {state.majority} members.")
    if signer_ids != sorted(set(signer_ids)) or encode_signed_statements(signatures) != content:
        raise IntegrityError(f"The file {SEAL_FILE!a} was changed.")
    return seal.date, tuple(signer_ids)


def _verify_models_and_policies(files: dict[str, bytes], state: State) -> frozenset[str]:
    """Verify that `files` match `state`, and return the digests of the model files."""
    model_digests = {
        name: compute_sha256(content)
        for name, content in files.items()
        if name.startswith(MODELS_PREFIX)
    }
    version_digests = {version.digest for version in state.versions.values()}
    for name, digest in model_digests.items():
        if name != get_model_file_name(digest) or digest not in version_digests:
            raise IntegrityError(f"The file {name[:100]!a} is not a version on the ledger.")
    if {name: files[name] for name in files.keys() - model_digests} != build_policy_files(state):
        raise IntegrityError("The agreements' files are not the policies in the statements.")
    return frozenset(model_digests.values())
