"""Measure the CPU time of `fedledger verify` on 10,000 statements, including process start-up.

python -m benchmarks.evidence [--statements N]
"""

import argparse
import resource
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.running import FEDLEDGER_EXECUTABLE
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.evidence.export import EvidenceDraft
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.consortium import Genesis, compute_consortium_id
from fedledger_registry.replay.policy import Policy
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import apply_record
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import LedgerRecord, UnsignedStatement

BLOCK_TIMESTAMP = 1_900_000_000
BANK_COUNT = 5
QUORUM = 3
TARGET_SECONDS = 5.0


def build_evidence(min_statement_count: int) -> tuple[bytes, int]:
    """Build evidence of five banks that run rounds and promote each version.

    The statements are signed and replayed in memory, without a chain.

    Args:
        min_statement_count: Rounds are added until the ledger has this many statements.

    Returns:
        The content of the evidence file, and the number of statements before the seals.
    """
    identities = [Identity() for _ in range(BANK_COUNT)]
    founders = tuple(
        identity.to_public(f"bank-{member_id}") for member_id, identity in enumerate(identities, 1)
    )
    salt = compute_sha256(b"salt")
    address = Identity().address
    genesis = Genesis(
        id=compute_consortium_id(salt, address, founders),
        salt=salt,
        founders=founders,
        hub_address=address,
        chain_id=1,
        contract=address,
    )
    state = State(genesis)

    def apply_statement(statement: kinds.Statement, signer_count: int) -> None:
        for identity in identities[:signer_count]:
            nonce = state.get_next_nonce(identity.address)
            unsigned = UnsignedStatement(
                state.domain, statement, identity.address, nonce, BLOCK_TIMESTAMP + 1, state.head
            )
            signed = identity.signer.sign(unsigned)
            apply_record(state, LedgerRecord(signed, BLOCK_TIMESTAMP, "0x" + state.head))

    policy = Policy(
        model="fraud",
        participants=tuple(founder.name for founder in founders),
        task=salt,
        max_rounds=min_statement_count,
        expires=datetime.fromtimestamp(BLOCK_TIMESTAMP + 100, UTC),
    )
    apply_statement(state.build_proposal(policy), 1)
    apply_statement(kinds.SignAgreement(1, state.get_agreement(1).digest), BANK_COUNT)
    while len(state.records) < min_statement_count:
        round_id = len(state.rounds) + 1
        proposal = kinds.ProposeRound(1, "p" * 400, BLOCK_TIMESTAMP + 10, BLOCK_TIMESTAMP + 20)
        apply_statement(proposal, 1)
        apply_statement(kinds.Join(round_id, salt, salt), BANK_COUNT)
        apply_statement(kinds.Push(round_id, salt, compute_sha256(b"%d" % round_id)), BANK_COUNT)
        apply_statement(state.vote(kinds.Promote, "fraud", round_id), QUORUM)
    statement_count = len(state.records)
    draft = EvidenceDraft(genesis, state.copy(), BLOCK_TIMESTAMP, [b"1"], "")
    apply_statement(draft.seal, QUORUM)
    return draft.export(state), statement_count


def main() -> None:
    """Build the evidence, verify it in a subprocess, and print that process's CPU time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statements", type=int, default=10_000)
    evidence, statement_count = build_evidence(parser.parse_args().statements)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(evidence)
        command = [FEDLEDGER_EXECUTABLE, "verify", file.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{statement_count:,} statements, {len(evidence) / 1e6:.1f} MB: "
        f"{usage.ru_utime + usage.ru_stime:.2f} s of CPU time "
        f"(target for 10,000: under {TARGET_SECONDS:g} s)"
    )


if __name__ == "__main__":
    main()
