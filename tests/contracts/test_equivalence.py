"""A stateful property test: the contract and `replay` agree on any sequence of statements.

The random walks are seeded. Most of their statements are valid, so that they reach deep states, and
some have one mutated field. `DifferentialLedger` compares every outcome, revert reason and head.
"""

import dataclasses
import random
import re

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.ledger.checkpoint import Checkpoint
from fedledger_registry.replay.entries import AgreementStatus, RoundStatus
from fedledger_registry.replay.revert_reasons import REVERT_REASONS
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import MAX_TEXT, apply_accepted_record, replay
from fedledger_registry.statements import kinds
from fedledger_registry.statements.codec import CODECS
from fedledger_registry.statements.signed import SignedStatement
from fedledger_registry.statements.values import ZERO_ADDRESS, ZERO_DIGEST
from tests.support.differential import DIGEST, DifferentialLedger

OTHER_DIGEST = compute_sha256(b"other")
KIND_WEIGHTS = dict.fromkeys(kinds.KINDS, 2) | {
    kinds.Leave: 0.3,
    kinds.Remove: 0.7,
    kinds.Suspend: 1,
    kinds.Withdraw: 0.7,
    kinds.ProposeAgreement: 4,
    kinds.SignAgreement: 8,
    kinds.ProposeRound: 6,
    kinds.Join: 10,
    kinds.Push: 10,
    kinds.Promote: 5,
    kinds.RollBack: 4,
}
SINGLE_SIGNER_KINDS = (
    kinds.Leave,
    kinds.Withdraw,
    kinds.Decline,
    kinds.RegisterLocal,
    kinds.ProposeAgreement,
    kinds.ProposeRound,
)


class RandomWalk:
    def __init__(self, evm, seed):
        self.rng = random.Random(seed)
        self.ledger = DifferentialLedger(evm, founder_count=self.rng.randint(2, 5))
        self.state = self.ledger.state
        self.rejection_causes = []
        if seed % 4:  # Most walks start with versions to vote on.
            agreement_id = self.ledger.create_agreement(max_rounds=self.rng.choice([4, 100]))
            for _ in range(3):
                self.ledger.publish_version(agreement_id)

    def choose_value(self, *pools):
        """Choose from the first non-empty pool, but skip each pool with a probability of 0.1."""
        pools = [list(pool) for pool in pools if pool]
        while len(pools) > 1 and self.rng.random() < 0.1:
            pools.pop(0)
        return self.rng.choice(pools[0])

    def run_step(self):
        (kind,) = self.rng.choices(list(KIND_WEIGHTS), list(KIND_WEIGHTS.values()))
        statement = kind(**self.generate_fields(kind))
        for signer in self.choose_signers(kind):
            if error := self.ledger.try_submit(self.sign_with_mutations(signer, statement)):
                self.rejection_causes.append(error.cause)
        self.ledger.advance_time(self.choose_value([0, 1], self.list_delays_to_deadlines(), [50]))

    def choose_signers(self, kind):
        ledger = self.ledger
        if kind is kinds.Apply:
            return [self.choose_value([ledger.create_key()], ledger.keys.values())]
        member_ids = self.rng.sample(
            sorted(self.state.active_member_ids), len(self.state.active_member_ids)
        )
        if kind in SINGLE_SIGNER_KINDS:
            signer_count = 1
        else:
            signer_count = self.choose_value([len(member_ids)], range(1, len(member_ids) + 1))
        return [
            self.choose_value([ledger.get_member_key(member_id)], [member_id], ledger.keys.values())
            for member_id in member_ids[:signer_count]
        ]

    def list_delays_to_deadlines(self):
        """Return the delays to each deadline and the second before it, where < and <= differ."""
        deadlines = [
            deadline
            for round_ in self.state.rounds.values()
            for deadline in (round_.join_deadline, round_.deadline)
        ]
        deadlines += [agreement.terms.expiry for agreement in self.state.agreements.values()]
        delays = [deadline - self.ledger.now for deadline in deadlines]
        return [delay - offset for delay in delays for offset in (0, 1) if 0 < delay <= 200]

    def choose_agreement_id(self, kind):
        is_signature = kind is kinds.SignAgreement
        status = AgreementStatus.PROPOSED if is_signature else AgreementStatus.IN_FORCE
        matching_ids = [
            agreement.id
            for agreement in self.state.agreements.values()
            if agreement.get_status(self.ledger.now) is status
        ]
        return self.choose_value(matching_ids, self.state.agreements, [0])

    def choose_round_id(self, status):
        matching_ids = [
            round_.id
            for round_ in self.state.rounds.values()
            if round_.get_status(self.ledger.now) is status
        ]
        return self.choose_value(matching_ids, self.state.rounds, [0])

    def generate_fields(self, kind):
        """Return field values with which a statement of `kind` is probably valid."""
        state = self.state
        now = self.ledger.now
        choose = self.choose_value
        agreement_id = self.choose_agreement_id(kind)
        round_status = RoundStatus.JOINING if kind is kinds.Join else RoundStatus.TRAINING
        if kind is kinds.Decline:
            round_status = choose([RoundStatus.JOINING, RoundStatus.TRAINING])
        participant_ids = choose(
            [sorted(state.active_member_ids)] * 2 + [[choose(sorted(state.active_member_ids))]]
        )
        values = {
            "name": choose([f"applicant-{len(state.records) // 40}"], ["bank-1"]),
            "applicant": choose(state.applications, self.ledger.keys),
            "member": choose(state.members),
            "account": choose([None], self.ledger.keys),
            "epoch": state.epoch,
            "head": choose([state.head], state.heads),
            "date": now + choose([0, 60, 61]),
            "model": choose(["fraud"], ["other"]),
            "participants": sum(1 << member_id for member_id in participant_ids),
            "round_quorum": self.rng.randint(1, len(participant_ids)),
            "promotion_quorum": self.rng.randint(1, len(participant_ids)),
            "max_rounds": choose([2, 50, 50]),
            "expiry": now + choose([100_000], [100]),
            "amends": choose([0, 0, agreement_id]),
            "agreement": agreement_id,
            "budget": choose([0, 0, 1, 500_000, 500_000]),
            "join_deadline": now + 50,
            "deadline": now + choose([100], [50]),
            "round": self.choose_round_id(round_status),
            "hyperparameters": choose(["", "{}"]),
            "digest": DIGEST,
        }
        if kind is kinds.SignAgreement and agreement_id:
            values["digest"] = state.agreements[agreement_id].digest
        if issubclass(kind, kinds.VersionStatement):
            values |= self.generate_version_fields(kind)
        if "account" in CODECS[kind].fixed_fields:
            values["account"] = values["account"] or self.ledger.create_key().address
        defaults = {"uint256": 1, "bytes32": DIGEST, "string": "{}", "bool": choose([True, False])}
        solidity_types = CODECS[kind].members
        return {
            field.name: values.get(field.name, defaults.get(solidity_types[field.name]))
            for field in dataclasses.fields(kind)
        }

    def generate_version_fields(self, kind):
        versions = list(self.state.versions.values())
        if not versions:
            return {}
        needs_local = kind in (kinds.Share, kinds.Report)
        candidates = [version for version in versions if bool(version.author) == needs_local]
        version = self.choose_value(candidates[-3:], versions)
        fields = {"model": version.model, "version": version.number, "digest": version.digest}
        if kind is kinds.RollBack and self.rng.random() < 0.3:
            fields |= {"version": 0, "digest": ZERO_DIGEST}
        return fields | {"epoch": self.state.models[version.model].epoch}

    def sign_with_mutations(self, signer, statement):
        """Sign `statement`, sometimes after mutating a field, its header or its signature."""
        rng = self.rng
        fields = dataclasses.fields(statement)
        if fields and rng.random() < 0.1:
            name = rng.choice(fields).name
            solidity_type = CODECS[type(statement)].members[name]
            mutated_value = self.mutate_value(solidity_type, getattr(statement, name))
            statement = dataclasses.replace(statement, **{name: mutated_value})
        header = {}
        if rng.random() < 0.08:
            header_mutations = [
                {"nonce": rng.randrange(60)},
                {"nonce": rng.randrange(500)},
                {"expires": self.ledger.now + rng.choice([0, 1])},
                {"anchor": rng.choice([OTHER_DIGEST, *self.state.heads[-130:][:3]])},
                {"signer": rng.choice([ZERO_ADDRESS, *self.ledger.keys])},
            ]
            header = rng.choice(header_mutations)
        signed = self.ledger.sign_statement(signer, statement, **header)
        if rng.random() < 0.01:
            return SignedStatement(signed.payload, rng.randbytes(32) + signed.signature[32:])
        return signed

    def mutate_value(self, solidity_type, value):
        if solidity_type == "uint256":
            overflows = [value + 2**bits for bits in (8, 24, 32, 40, 64, 128, 255)]
            return self.choose_value([0, value + 1, max(value - 1, 0), self.rng.choice(overflows)])
        mutations = {
            "bool": [True],
            "address": [ZERO_ADDRESS],
            "bytes32": [ZERO_DIGEST, OTHER_DIGEST],
            "string": ["", " a", "é", "\udcff", "a\n", "a" * 64, "a" * 65, "a" * (MAX_TEXT + 1)],
        }
        return self.choose_value(mutations[solidity_type])


def assert_checkpointed_replay_matches(walk, path):
    """Replay the walk, saving and reloading a checkpoint at `path` every 20 statements."""
    genesis = walk.ledger.genesis
    records = walk.state.records
    state = State(genesis)
    checkpoint = Checkpoint(path, genesis)
    for start in range(0, len(records), 20):
        for record in records[start : start + 20]:
            apply_accepted_record(state, record)
        checkpoint.save(state, 0)
        checkpoint.close()
        checkpoint = Checkpoint(path, genesis)
        state, _ = checkpoint.load()
    assert vars(state) == vars(walk.state)
    checkpoint.close()


def run_walk(evm, seed, step_count):
    walk = RandomWalk(evm, seed)
    for step in range(step_count):
        walk.run_step()
        if step % 25 == 24:
            walk.ledger.assert_states_match()
    assert vars(replay(walk.ledger.genesis, walk.state.records)) == vars(walk.state)
    return walk


def test_contract_matches_replay_on_every_evm(evm):
    assert len(run_walk(evm, seed=100, step_count=75).state.records) > 10


def test_contract_matches_replay_on_walks_that_cover_every_rule(anvil, tmp_path):
    accepted_kinds = set()
    rejection_causes = set()
    for seed in range(8):
        walk = run_walk(anvil, seed, step_count=300)
        assert_checkpointed_replay_matches(walk, tmp_path / str(seed))
        accepted_kinds |= {type(record.statement) for record in walk.state.records}
        rejection_causes |= set(walk.rejection_causes)

    assert accepted_kinds == set(kinds.KINDS)
    uncovered_errors = set()
    for error_name, (_, template, _) in REVERT_REASONS.items():
        pattern = re.sub(r"{\w+}", r"\\w+", template)
        if not any(re.fullmatch(pattern, cause) for cause in rejection_causes):
            uncovered_errors.add(error_name)
    # Each of these has its own test.
    assert uncovered_errors <= {"Malformed", "ConsortiumFull", "TooManyApplications"}
