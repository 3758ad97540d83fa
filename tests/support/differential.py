"""Differential testing of the contract against `replay`, under a clock that the test controls.

Every statement is applied to both, and any difference between them fails the test.
"""

import json
from datetime import UTC, datetime

from eth_abi import decode, encode
from eth_utils import function_abi_to_4byte_selector, get_abi_input_types, to_checksum_address

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import FedledgerError
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger import abi
from fedledger_registry.ledger.consortium import Genesis, compute_consortium_id
from fedledger_registry.replay.entries import (
    AgreementStatus,
    MemberStatus,
    RegisteredModel,
    RoundStatus,
)
from fedledger_registry.replay.policy import Policy
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import apply_record
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import LedgerRecord, UnsignedStatement

DIGEST = compute_sha256(b"model")

_SHIPPED_BYTECODE = json.loads(abi.CONTRACT_FILE.read_text())["bytecode"]
_DEPLOYMENT_GAS = 29_000_000
_SUBMISSION_GAS = 5_000_000


class DifferentialLedger:
    """A new ledger on `evm`, a chain that mines only on request, and its replayed `state`.

    A `signer` argument is a member id or a `KeySigner`. `header` arguments override the defaults of
    the statement's header fields.
    """

    def __init__(self, evm, founder_count=5, bytecode=_SHIPPED_BYTECODE):
        self._evm = evm
        payer = evm.payer() if hasattr(evm, "payer") else None
        self._sender = payer or KeySigner()
        self._gas_price = int(self._call_rpc("eth_gasPrice"), 16) if payer else 0
        self._transaction_count = 0
        self._chain_id = int(self._call_rpc("eth_chainId"), 16)
        self.now = int(self._call_rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16) + 1
        self.keys = {}
        self.gas_used = []
        founders = tuple(
            Identity(self.create_key()).to_public(f"bank-{member_id}")
            for member_id in range(1, founder_count + 1)
        )
        salt = compute_sha256(b"salt")
        hub_address = KeySigner().address
        creation_code = abi.encode_deployment(salt, hub_address, founders)
        arguments = creation_code.removeprefix(bytes.fromhex(_SHIPPED_BYTECODE[2:]))
        receipt = self._mine(data=bytes.fromhex(bytecode[2:]) + arguments, gas=_DEPLOYMENT_GAS)
        self.genesis = Genesis(
            id=compute_consortium_id(salt, hub_address, founders),
            salt=salt,
            founders=founders,
            hub_address=hub_address,
            chain_id=self._chain_id,
            contract=receipt["contractAddress"],
        )
        self.state = State(self.genesis)

    def advance_time(self, seconds):
        self.now += seconds

    def create_key(self):
        key = KeySigner()
        self.keys[key.address] = key
        return key

    def get_member_key(self, member_id):
        return self.keys[self.state.members[member_id].address]

    def sign_statement(self, signer, statement, /, **header):
        key = self.get_member_key(signer) if isinstance(signer, int) else signer
        defaults = {
            "domain": self.state.domain,
            "signer": key.address,
            "nonce": self.state.get_next_nonce(key.address),
            "expires": self.now + 60,
            "anchor": self.state.head,
        }
        return key.sign(UnsignedStatement(statement=statement, **defaults | header))

    def try_submit(self, signed):
        """Return the error with which both rejected `signed`, or `None` if both accepted it."""
        statement = signed.payload.statement
        calldata = abi.encode_submit_call([abi.to_contract_struct(signed)])
        contract_error = self.simulate_call(calldata).get("error")
        try:
            apply_record(self.state, LedgerRecord(signed, self.now, ""))
        except FedledgerError as replay_error:
            assert contract_error, f"only replay rejects {statement}: {replay_error}"
            assert repr(abi.decode_revert_error(contract_error.get("data"))) == repr(replay_error)
            return replay_error
        assert not contract_error, f"only the contract rejects {statement}: {contract_error}"
        receipt = self.send_transaction(calldata)
        log = receipt["logs"][-1]
        assert abi.get_log_head(log) == self.state.head
        assert abi.decode_record(log, self.state.domain).signed == signed
        self.gas_used.append(int(receipt["gasUsed"], 16))
        return None

    def expect_rejection(self, signer, statement, **header):
        """Assert that both reject `statement`, and return the error."""
        error = self.try_submit(self.sign_statement(signer, statement, **header))
        assert error, f"{statement} was accepted"
        return error

    def submit(self, signer, statement, **header):
        """Assert that both accept `statement`."""
        error = self.try_submit(self.sign_statement(signer, statement, **header))
        assert error is None, error

    def submit_as_each(self, member_ids, statement):
        for member_id in member_ids:
            self.submit(member_id, statement)

    def simulate_call(self, calldata):
        """Return the JSON-RPC response to a call of the contract at the time `now`."""
        request = {"to": self.genesis.contract, "data": "0x" + calldata.hex()}
        return self._evm.send_request("eth_call", request, "latest", {}, {"time": hex(self.now)})

    def send_transaction(self, calldata):
        """Mine a call of the contract without updating `state`, and return the receipt."""
        contract = to_checksum_address(self.genesis.contract)
        return self._mine(to=contract, data=calldata, gas=_SUBMISSION_GAS)

    def call_view(self, function_name, *arguments):
        """Return the words that a view function returns, as integers."""
        (function,) = (entry for entry in abi.ABI if entry.get("name") == function_name)
        calldata = function_abi_to_4byte_selector(function)
        calldata += encode(get_abi_input_types(function), arguments)
        output = bytes.fromhex(self.simulate_call(calldata)["result"][2:])
        return decode(["uint256"] * (len(output) // 32), output)

    def assert_states_match(self):
        """Compare the result of every view function with the replayed state."""
        state = self.state
        bitmaps = [
            sum(1 << member.id for member in state.members.values() if member.status is status)
            for status in (MemberStatus.ACTIVE, MemberStatus.SUSPENDED)
        ]
        assert self.call_view("membership") == (*bitmaps, state.epoch)
        for address in self.keys:
            member = state.find_member_by_address(address)
            expected_id = member.id if member and member.is_active else 0
            assert self.call_view("memberAt", address) == (expected_id,)
        # The contract's enums have the same order, after a first value that means "unknown".
        for agreement in state.agreements.values():
            expected_index = 1 + list(AgreementStatus).index(agreement.get_status(self.now))
            assert self.call_view("agreementStatus", agreement.id) == (expected_index,)
        assert self.call_view("agreementStatus", len(state.agreements) + 1) == (0,)
        for round_ in state.rounds.values():
            expected_index = 1 + list(RoundStatus).index(round_.get_status(self.now))
            assert self.call_view("roundStatus", round_.id) == (expected_index,)
        assert self.call_view("roundStatus", len(state.rounds) + 1) == (0,)
        for model in (*state.models.values(), RegisteredModel("unused")):
            expected = (model.version_count, model.agreement, model.champion or 0, model.epoch)
            assert self.call_view("profileOf", model.name) == expected

    def build_agreement_proposal(self, member_ids=None, amends=0, duration=100_000, **terms):
        defaults = {
            "model": "fraud",
            "participants": self.state.get_member_names(member_ids or self.state.active_member_ids),
            "task": compute_sha256(b"task"),
            "expires": datetime.fromtimestamp(self.now + duration, UTC),
        }
        return self.state.build_proposal(Policy(**defaults | terms), amends)

    def create_agreement(self, member_ids=None, **terms):
        """Return the id of a new agreement that all its participants have signed."""
        member_ids = sorted(member_ids or self.state.active_member_ids)
        self.submit(member_ids[0], self.build_agreement_proposal(member_ids, **terms))
        agreement = self.state.get_agreement(len(self.state.agreements))
        self.submit_as_each(member_ids, kinds.SignAgreement(agreement.id, agreement.digest))
        return agreement.id

    def propose_round(self, agreement_id, joining_ids=()):
        """Return the id of a new round, whose deadlines are 100 and 200 seconds from `now`."""
        proposer_id = min(self.state.get_agreement(agreement_id).participants)
        proposal = kinds.ProposeRound(agreement_id, "{}", self.now + 100, self.now + 200)
        self.submit(proposer_id, proposal)
        round_id = len(self.state.rounds)
        self.submit_as_each(joining_ids, kinds.Join(round_id, DIGEST, DIGEST))
        return round_id

    def publish_version(self, agreement_id):
        """Run a round with all participants, and return the number of its version."""
        member_ids = sorted(self.state.get_agreement(agreement_id).participants)
        round_id = self.propose_round(agreement_id, member_ids)
        self.submit_as_each(member_ids, kinds.Push(round_id, DIGEST, DIGEST))
        return self.state.get_round(round_id).version

    def _call_rpc(self, method, *params):
        response = self._evm.send_request(method, *params)
        assert "error" not in response, response
        return response["result"]

    def _mine(self, **fields):
        """Mine a transaction with `fields` in a block at the time `now`, and return the receipt."""
        fields |= {
            "chainId": self._chain_id,
            "nonce": self._transaction_count,
            "gasPrice": self._gas_price,
        }
        raw_transaction = self._sender.sign_transaction(fields)
        transaction_hash = self._call_rpc("eth_sendRawTransaction", "0x" + raw_transaction.hex())
        self._transaction_count += 1
        self._call_rpc("evm_mine", self.now)
        return self._call_rpc("eth_getTransactionReceipt", transaction_hash)
