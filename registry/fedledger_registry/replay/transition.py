"""The state transition function, from which nodes, the hub and auditors all derive the state."""

from collections.abc import Callable, Iterable
from typing import Any

from fedledger_registry.errors import FedledgerError, IntegrityError
from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.rules import agreements, membership, rounds, versions
from fedledger_registry.replay.rules.context import RuleContext, require_recent_head
from fedledger_registry.replay.state import GenesisParameters, State, pack_head
from fedledger_registry.statements import kinds
from fedledger_registry.statements.codec import CODECS
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import LedgerRecord
from fedledger_registry.statements.values import encode_text, keccak

MAX_TEXT = 16_384
"""The maximum size in bytes of a string field: a policy, a plan or a set of hyperparameters."""

NONCE_WINDOW = 208
"""Nonces are accepted in any order within this distance of the highest. Older ones are rejected."""

_RULES: dict[type[kinds.Statement], Callable[[RuleContext, Any], None]] = {
    kinds.Apply: membership.add_application,
    kinds.Admit: membership.admit_member,
    kinds.Suspend: membership.suspend_member,
    kinds.Reinstate: membership.reinstate_member,
    kinds.Remove: membership.remove_member,
    kinds.Leave: membership.leave_consortium,
    kinds.RotateKeys: membership.rotate_keys,
    kinds.ReplaceKeys: membership.replace_keys,
    kinds.ReplaceHub: membership.replace_hub,
    kinds.Answer: membership.record_challenge_response,
    kinds.Seal: membership.record_seal,
    kinds.ProposeAgreement: agreements.propose_agreement,
    kinds.SignAgreement: agreements.sign_agreement,
    kinds.Withdraw: agreements.withdraw_from_agreement,
    kinds.ProposeRound: rounds.propose_round,
    kinds.Join: rounds.join_round,
    kinds.CloseRoster: rounds.close_roster,
    kinds.Decline: rounds.decline_round,
    kinds.Push: rounds.submit_result,
    kinds.RegisterLocal: versions.register_local_version,
    kinds.Share: versions.share_hyperparameters,
    kinds.Report: versions.record_report,
    kinds.Acknowledge: versions.record_acknowledgement,
    kinds.Promote: versions.promote_version,
    kinds.RollBack: versions.roll_back_champion,
    kinds.Revoke: versions.revoke_version,
}


def replay(genesis: GenesisParameters, records: Iterable[LedgerRecord]) -> State:
    """Derive a ledger's state, checking every signature and rule.

    Args:
        genesis: The values that were fixed at deployment.
        records: Every statement from the first, in ledger order.

    Returns:
        The state after the last record.

    Raises:
        IntegrityError: A record is invalid. The message gives the number of the first such record.
    """
    state = State(genesis)
    for record in records:
        apply_accepted_record(state, record)
    return state


def apply_accepted_record(state: State, record: LedgerRecord) -> None:
    """Apply to `state` a `record` that a chain or an evidence archive reports as accepted.

    Raises:
        IntegrityError: The contract would have rejected the record, so its source is corrupt or
            dishonest. `state` is unchanged.
    """
    try:
        if record.time < state.time:
            raise IntegrityError("Its timestamp is earlier than that of the previous statement.")
        apply_record(state, record)
    except FedledgerError as error:
        number = len(state.records) + 1
        raise IntegrityError(f"Statement {number} breaks the rules. {error.cause}") from None


def apply_record(state: State, record: LedgerRecord) -> None:
    """Apply `record` to `state` in place, as the contract would.

    Raises:
        FedledgerError: The error for the contract's revert reason. `state` is unchanged.
    """
    unsigned = record.signed.payload
    statement = unsigned.statement
    signer = unsigned.signer
    for field_name in CODECS[type(statement)].text_fields:
        size = len(encode_text(getattr(statement, field_name)))
        require(size <= MAX_TEXT, "TextTooLong", size, MAX_TEXT)
    require(unsigned.domain == state.domain and is_authentic(record.signed), "BadSignature", signer)
    nonce_window = _use_nonce(unsigned.nonce, *state.nonces.get(signer, (0, 0)))
    require(record.time < unsigned.expires, "Expired")
    require_recent_head(state, unsigned.anchor)
    member = state.find_member_by_address(signer)
    require(
        isinstance(statement, kinds.Apply) or (member and member.is_active), "NotMember", signer
    )
    require(type(statement) in _RULES, "Malformed")

    _RULES[type(statement)](RuleContext(state, record, member.id if member else 0), statement)

    state.nonces[signer] = nonce_window
    state.heads.append(compute_next_head(state, record))
    state.records.append(record)


def compute_next_head(state: State, record: LedgerRecord) -> str:
    """Return the head that results from appending `record` to `state`."""
    preimage = bytes.fromhex(state.head) + record.signed.payload.digest + record.time.to_bytes(32)
    return pack_head(keccak(preimage), len(state.heads))


def _use_nonce(nonce: int, highest_nonce: int, used_nonces: int) -> tuple[int, int]:
    """Return the highest nonce and the bitmap of used nonces after `nonce` is used."""
    if nonce > highest_nonce:
        used_nonces = (used_nonces << min(nonce - highest_nonce, NONCE_WINDOW)) % 2**NONCE_WINDOW
        highest_nonce = nonce
    offset = highest_nonce - nonce
    require(offset < NONCE_WINDOW and not used_nonces >> offset & 1, "AlreadyUsed", nonce)
    return highest_nonce, used_nonces | 1 << offset
