"""A consortium whose hubs and nodes are real processes that a test can kill and restart."""

import multiprocessing
import os
import threading
from contextlib import ExitStack

from fedledger import AgreementRequest, Client, RoundRequest
from fedledger.demo.simulator import simulate
from fedledger_node.api.server import NodeSettings, run_node
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.hub.run import run_hub
from fedledger_registry.identity import Identity, RandomSecret, save_identity
from tests.support.chain import run_test_chain

MODEL = "fraud"
SECRET = RandomSecret()


class Processes(ExitStack):
    """Starts processes under `directory`, and kills them on exit."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.clients = {}
        self._processes = {}
        self._urls = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "tests.support.preload"])
        self.chain = self.enter_context(ExitStack())

    def create_consortium(self, identities, chain=None, **node_settings):
        """Start a hub and the founders' nodes, and have them sign an agreement.

        Without a running `chain`, a new one is started.
        """
        chain = chain or self.chain.enter_context(run_test_chain(self.directory / "chain"))
        self.banks = chain.deploy_consortium(identities)
        self.banks.consortium.save(self.directory / "consortium.json")
        hub_url = self.start_hub("hub")
        self._consortium = self.banks.consortium.model_copy(update={"hub_url": hub_url})
        for number, identity in enumerate(identities, 1):
            self.add(f"bank-{number}", identity, **node_settings)
        self.create_agreement(list(self.clients))

    def create_agreement(self, participants, **terms):
        """Create agreement 1 on a simulated data set named `rows`. Every member may pull."""
        self.simulation = simulation = simulate(len(participants), cards=600, days=30)
        terms |= {"model": MODEL, "participants": participants, "pull": "members"}
        terms.setdefault("max_rounds_on_same_rows", 10_000)
        request = AgreementRequest(task=simulation.task.to_toml(), **terms)
        self.clients["bank-1"].agreements.propose(request)
        for name, rows in zip(participants, simulation.banks, strict=True):
            client = self.clients[name]
            rows.write_parquet(self.directory / "rows.parquet")
            client.datasets.register("rows", [self.directory / "rows.parquet"])
            client.agreements.sign(1, "rows")

    def start_hub(self, name):
        """Start a hub with an empty store, and return its URL."""
        consortium_file = self.directory / "consortium.json"
        return self._spawn(name, run_hub, consortium_file, self.directory / name, ServerConfig())

    def add(self, name, identity=None, **node_settings):
        """Create a node's directory, start the node and return its client."""
        node_directory = NodeDirectory(self.directory / name)
        save_identity(node_directory.keystore, identity or Identity(), SECRET)
        self._consortium.save(node_directory.consortium_file)
        return self.start(name, **node_settings)

    def start(self, name, **node_settings):
        """Start a node from its existing directory, and return its client."""
        node_directory = NodeDirectory(self.directory / name)
        settings = NodeSettings(node_directory.path, SECRET, **node_settings)
        self._urls[name] = self._spawn(name, run_node, settings)
        self.clients[name] = self.create_client(name, node_directory.admin_token_file)
        return self.clients[name]

    def create_client(self, name, token):
        return Client(self._urls[name], token)

    def get_pid(self, name):
        return self._processes[name].pid

    def get_url(self, name):
        return self._urls[name]

    def kill(self, name):
        self._processes[name].kill()
        self._processes[name].join()

    def train(self, trees):
        rounds = self.clients["bank-1"].rounds
        proposed = rounds.propose(RoundRequest(agreement=1, parameters={"trees": trees}))
        return rounds.follow(proposed.id)

    def _spawn(self, name, run, *arguments):
        receiver, sender = self._context.Pipe(duplex=False)
        log_file = self.directory / f"{name}.log"
        process = self._context.Process(
            target=_run_in_child, args=(run, arguments, sender, log_file), daemon=True
        )
        process.start()
        sender.close()
        if name not in self._processes:
            self.callback(self.kill, name)
        self._processes[name] = process
        try:
            return receiver.recv()
        except EOFError:
            raise AssertionError(f"{name} did not start: {log_file.read_text()[-3000:]}") from None


def _run_in_child(run, arguments, sender, log_file):
    def exit_with_parent():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with log_file.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    run(*arguments, on_ready=sender.send)
