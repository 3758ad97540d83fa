"""Real node processes on third-party chains, and on chains that are slow, rewound or replaced."""

import copyreg
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedledger import AgreementRequest
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import FedledgerError
from fedledger_registry.evidence.verify import verify
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.statements import kinds
from tests.support.chain import Chain, run_test_chain
from tests.support.command import run_fedledger
from tests.support.networks import EXTERNAL_NETWORKS, run_besu_emulator, run_network
from tests.support.processes import MODEL, Processes
from tests.support.waiting import wait_until

# A payer key is pickled when it is passed to a node's process.
copyreg.pickle(KeySigner, lambda key: (KeySigner, (key.secret,)))


class ProcessesWithPayer(Processes):
    def start(self, name, **settings):
        return super().start(name, payer=self.banks.chain.payer(), **settings)


@pytest.mark.parametrize("network", EXTERNAL_NETWORKS)
def test_round_promotion_and_evidence_work_on_third_party_chain(network, tmp_path):
    with (
        run_network(network, tmp_path / network) as chain,
        ProcessesWithPayer(tmp_path) as processes,
    ):
        processes.create_consortium([Identity() for _ in range(3)], chain=chain)
        version = processes.train(3).version
        first, *others = processes.clients.values()
        outcomes = [client.models.promote(MODEL, version).carried for client in others]
        assert outcomes == [False, True]
        verified = verify(first.models.evidence(MODEL), processes.banks.consortium.id)
        champion = verified.state.champion_at(MODEL)
        assert verified.models == {champion.digest}
        assert verified.state.get_round(champion.round).roster == (1, 2, 3)
        assert verified.count_newer_statements(processes.banks.ledger.sync()) >= 2


@pytest.mark.slow
def test_round_needs_at_most_five_blocks(tmp_path):
    # A block is mined only once every node has a pending transaction, as on a chain with a long
    # block period. So the count is the number of sequential steps, whatever the machine's load.
    with run_besu_emulator() as besu, ThreadPoolExecutor(1) as pool, Processes(tmp_path) as nodes:
        nodes.create_consortium([Identity() for _ in range(3)], chain=Chain(besu.url, None))
        besu.mines_periodically = False
        block_count = 0
        training = pool.submit(nodes.train, 3)
        while not (state := nodes.banks.ledger.sync()).versions:
            sender_count = 3 if state.rounds else 1
            # The deadline ends the wait if a step has fewer senders.
            deadline = time.monotonic() + 45
            while besu.count_pending_senders() < sender_count and time.monotonic() < deadline:
                time.sleep(0.02)
            block_count += bool(besu.count_pending_senders())
            besu.mine()
            assert block_count <= 5
            assert not training.done() or training.result().version
        assert training.result().version == 1


def test_node_stops_signing_on_rewound_chain_and_continues_on_successor(tmp_path):
    chain_files = ChainDirectory(tmp_path / "chain")
    name = "bank-1"

    def assert_signing_stopped(node):
        wait_until(lambda: "restore the newest backup" in (node.members.me().trouble or ""), 120)
        journal = chain_files.journal_path.read_bytes()
        with pytest.raises(FedledgerError, match="Nothing is signed"):
            node.agreements.withdraw(1)
        assert chain_files.journal_path.read_bytes() == journal

    with Processes(tmp_path) as processes:
        with run_test_chain(chain_files.root) as chain:
            processes.create_consortium([Identity()], chain=chain)
            banks = processes.banks
            node = processes.clients[name]
            old_journal = chain_files.journal_path.read_bytes()
            version = processes.train(3).version
            (tmp_path / "evidence").write_bytes(node.models.evidence(MODEL, version))
            task = node.agreements.task(1)
        complete_journal = chain_files.journal_path.read_bytes()

        chain_files.journal_path.write_bytes(old_journal)
        with run_test_chain(chain_files.root, chain.server_config):
            assert_signing_stopped(node)
            processes.kill(name)
            with banks.create_client() as new_client:  # Write a different, longer history.
                new_client.submit(banks.members[0].signer, *[kinds.Answer("ab" * 32)] * 20)
            assert_signing_stopped(node := processes.start(name))

        chain_files.journal_path.write_bytes(complete_journal)
        with run_test_chain(chain_files.root, chain.server_config):
            wait_until(lambda: not node.members.me().trouble, 120)
            assert node.agreements.withdraw(1).status == "withdrawn"

        # The old chain is lost. The member keeps its keys, on a new chain and in a new directory.
        new_chain_files = ChainDirectory(tmp_path / "new-chain")
        with run_test_chain(new_chain_files.root) as chain:
            old_directory = NodeDirectory(tmp_path / name)
            new_directory = NodeDirectory(tmp_path / "successor")
            run_fedledger(
                *("deploy", "--succeed", tmp_path / "evidence"),
                *("--out", new_directory.consortium_file),
                *("--rpc", chain.url, "--rpc-token-file", new_chain_files.token_path),
                *("--hub-url", "http://127.0.0.1:1"),
            )
            successor = Consortium.load(new_directory.consortium_file)
            successor.save(tmp_path / "consortium.json")
            hub_url = processes.start_hub("new-hub")
            successor.model_copy(update={"hub_url": hub_url}).save(new_directory.consortium_file)
            shutil.copy(old_directory.keystore, new_directory.keystore)
            node = processes.clients[name] = processes.start("successor")
            node.datasets.register("rows", [tmp_path / "rows.parquet"])
            node.agreements.propose(AgreementRequest(model=MODEL, task=task))
            node.agreements.sign(1, "rows")
            new_evidence = verify(
                node.models.evidence(MODEL, processes.train(3).version), successor.id
            )

    old_evidence = verify((tmp_path / "evidence").read_bytes(), banks.consortium.id)
    predecessor = new_evidence.genesis.predecessor
    assert (predecessor.id, predecessor.head) == (banks.consortium.id, old_evidence.state.head)
    assert new_evidence.genesis.founders == old_evidence.genesis.founders
    forged = successor.model_copy(
        update={"predecessor": predecessor.model_copy(update={"head": predecessor.id})}
    )
    with pytest.raises(FedledgerError, match="does not commit to this predecessor"):
        Consortium.from_bytes(forged.to_bytes())
