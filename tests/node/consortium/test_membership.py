"""Changes of members, keys and hubs, while some of the processes are down."""

import time
from functools import partial

import pytest
from eth_account import Account

from fedledger import MotionRequest
from fedledger_node.consortium.keyring import Keyring
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger.external_signer import ExternalSigner
from fedledger_registry.statements.kinds import RotateKeys
from tests.support.processes import MODEL, SECRET, Processes
from tests.support.rpc import running_rpc_server
from tests.support.waiting import wait_until


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


def pass_motion(processes, voters, **motion):
    """Vote for `motion` as each of `voters`, and assert that the last vote reaches the quorum."""
    votes = [processes.clients[name].members.vote(MotionRequest(**motion)) for name in voters]
    assert [vote.carried for vote in votes] == [False] * (len(voters) - 1) + [True]


def pass_key_motion(processes, voters, action, name, identity):
    """Pass the motion `action`, which gives the member `name` the keys of `identity`."""
    keys = {"address": identity.address, "exchange_key": identity.exchange_key}
    pass_motion(processes, voters, action=action, member=name, **keys)


def wait_until_pulled(client, version_number, member_name):
    wait_until(lambda: member_name in client.models.version(MODEL, version_number).pulls)


def test_artifacts_replicate_across_member_key_and_hub_changes(processes):
    processes.create_consortium([Identity() for _ in range(3)])
    first, second, third = processes.clients.values()
    processes.train(1)

    # bank-2 crashes during a rotation, after the ledger has recorded the new keys and before
    # the node has replaced its keystore.
    processes.kill("bank-2")
    directory = NodeDirectory(processes.directory / "bank-2")
    state = processes.banks.ledger.sync()
    keyring = Keyring(directory, SECRET)
    unsent = keyring.prepare_rotation(state, None)
    keyring.save_pending(unsent)
    rotated = Keyring(directory, SECRET).prepare_rotation(state, None)
    assert rotated.address == unsent.address  # The first attempt may still be mined.
    processes.banks.submit_as(2, RotateKeys(rotated.address, rotated.exchange_key))
    second = processes.start("bank-2")
    assert second.members.me().member.address == rotated.address
    old_address = third.members.me().address
    assert third.members.rotate_keys().member.address != old_address
    proposal = processes.banks.ledger.state.build_proposal(processes.banks.create_policy())
    with pytest.raises(ForbiddenError):
        processes.banks.cast_votes(proposal, [3])
    digest = processes.train(2).digest

    # With bank-1 and the hub down, the other two replicate to a new member through a new hub.
    processes.kill("bank-1")
    processes.kill("hub")
    survivors = ["bank-2", "bank-3"]
    hub_url = processes.start_hub("second-hub")
    with pytest.raises(InvalidInputError, match="in the clear"):
        second.members.vote(
            MotionRequest(action="replace_hub", address=old_address, url="http://h.test")
        )
    pass_motion(processes, survivors, action="replace_hub", address=Identity().address, url=hub_url)
    fourth = processes.add("bank-4", new_identity := Identity())
    fourth.members.apply("bank-4")
    with pytest.raises(NotFoundError, match="No open application"):
        pass_key_motion(processes, survivors, "admit", "bank-4", Identity())
    pass_key_motion(processes, survivors, "admit", "bank-4", new_identity)
    wait_until_pulled(fourth, 1, "bank-4")
    wait_until_pulled(fourth, 2, "bank-4")
    assert compute_sha256(fourth.models.download(MODEL, 2)) == digest
    assert fourth.agreements.task(1) == second.agreements.task(1)

    # bank-1 has lost its data directory, and recovers its membership and its files.
    first = processes.add("bank-1-replacement", replacement_identity := Identity())
    voters = [*survivors, "bank-4"]
    pass_key_motion(processes, voters, "replace_keys", "bank-1", replacement_identity)
    wait_until_pulled(first, 2, "bank-1")
    assert first.members.me().hub == hub_url

    voters = ["bank-1-replacement", *survivors]
    pass_motion(processes, voters, action="suspend", member="bank-4")
    with pytest.raises(ForbiddenError):
        fourth.models.pull(MODEL, 1)
    first.members.vote(MotionRequest(action="reinstate", member="bank-4"))
    (motion,) = fourth.members.motions()
    assert (motion.action, motion.voters) == ("reinstate", ["bank-1"])
    deciding_vote = second.members.vote(MotionRequest(action="reinstate", member="bank-4"))
    assert deciding_vote.carried
    assert fourth.models.pull(MODEL, 1).held
    with pytest.raises(ConflictError, match="This node is bank-4"):
        fourth.members.leave("bank-3")
    assert fourth.members.leave("bank-4").member.standing == "left"


def test_external_signer_node_controls_serving_while_chain_and_hub_are_down(processes):
    keys = {key.address: key for key in (KeySigner(), KeySigner())}
    current_address, next_address = keys

    def sign_typed_data(_, params):
        key = keys.get(params[0], keys[current_address])
        signed = Account.sign_typed_data(key.secret, full_message=params[1])
        return {"result": signed.signature.to_0x_hex()}

    signer_url = processes.enter_context(running_rpc_server(sign_typed_data))
    connect_signer = partial(ExternalSigner, signer_url)
    founder = Identity(connect_signer(current_address))
    processes.create_consortium([founder], connect_signer=connect_signer)
    admin = processes.clients["bank-1"]
    with pytest.raises(InvalidInputError, match="pass its address"):
        admin.members.rotate_keys()
    with pytest.raises(IntegrityError, match="holds that key"):
        admin.members.rotate_keys(KeySigner().address)
    assert admin.members.rotate_keys(next_address).member.address == next_address

    token = admin.access.issue("bo", ["approver"]).token
    digests = [processes.train(trees).digest for trees in (1, 2, 3)]
    approver = processes.create_client("bank-1", token)
    approver.models.promote(MODEL, 1)
    promotion_time = approver.models.decisions(MODEL)[0].time
    # Block times are whole seconds, and the second promotion needs a later one.
    wait_until(lambda: time.time() >= promotion_time.timestamp() + 2)
    approver.models.promote(MODEL, 2)
    assert [approver.models.champion(MODEL, at).number for at in (promotion_time, None)] == [1, 2]
    assert approver.serving.get(MODEL).version == 2

    def restart_node():
        processes.kill("bank-1")
        processes.start("bank-1", connect_signer=connect_signer)
        return processes.create_client("bank-1", token)

    processes.kill("hub")
    processes.chain.close()
    approver = restart_node()
    with pytest.raises(UnavailableError):
        approver.models.promote(MODEL, 3)
    with pytest.raises(UnavailableError):  # A `NotFoundError` would be misleading.
        approver.models.champion(MODEL)
    assert approver.serving.get(MODEL).digest == digests[1]
    assert approver.serving.roll_back(MODEL).digest == digests[0]
    with pytest.raises(ConflictError, match="no earlier version"):
        approver.serving.roll_back(MODEL, 1)
    with pytest.raises(ConflictError, match="refused at this bank"):
        approver.serving.pin(MODEL, 2)
    assert approver.serving.pin(MODEL, 3).digest == digests[2]

    approver = restart_node()
    served = approver.serving.get(MODEL)
    assert (served.version, served.champion, served.refused) == (3, 2, [2])
    assert approver.serving.unpin(MODEL).version == 1
    history = approver.serving.history(MODEL)
    changes = [(change.version, change.person) for change in reversed(history)]
    assert changes == [(1, None), (2, None), (1, "bo"), (3, "bo"), (1, "bo")]
