"""A real local consortium (chain, hub and node processes), driven through the REST API."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fedledger import AgreementRequest, Client, RoundRequest
from fedledger.demo.simulator import Simulation, simulate
from fedledger_deploy.local.consortium import LocalConsortium, RunningConsortium

_model_numbers = count(1)


@dataclass
class Nodes:
    """Running nodes, each of which starts with a small simulated data set named `rows`."""

    directory: Path
    running: RunningConsortium
    clients: list[Client]
    simulation: Simulation

    def register(self, bank_index, name, table):
        path = self.directory / f"{name}-{bank_index}.parquet"
        table.write_parquet(path)
        return self.clients[bank_index].datasets.register(name, [path])

    def propose(self, **terms):
        """Propose an agreement with the `AgreementRequest` fields `terms`, on a new model."""
        defaults = {
            "model": f"model-{next(_model_numbers)}",
            "task": self.simulation.task.to_toml(),
            "max_rounds_on_same_rows": 10_000,  # All tests that share the nodes use the same rows.
        }
        return self.clients[0].agreements.propose(AgreementRequest(**defaults | terms))

    def create_agreement(self, dataset="rows", **terms):
        """Propose an agreement, and have all its participants sign it."""
        agreement = self.propose(**terms)
        for node, client in zip(self.running.nodes, self.clients, strict=True):
            if node.name in agreement.policy.participants:
                signed = client.agreements.sign(agreement.id, dataset)
        return signed

    def start(self, agreement, parameters=None, **plan):
        """Propose a round, by default of five trees, without waiting for it."""
        parameters = {"trees": 5} if parameters is None else parameters
        request = RoundRequest(agreement=agreement.id, parameters=parameters, **plan)
        return self.clients[0].rounds.propose(request)

    def train(self, agreement, parameters=None, **plan):
        return self.clients[0].rounds.follow(self.start(agreement, parameters, **plan).id)

    def get_command_options(self, bank_index=0):
        """Return the options with which a command reaches a node."""
        node = self.running.nodes[bank_index]
        return ["--node", node.url, "--token-file", node.token_file]


@contextmanager
def run_nodes(directory, banks=3):
    with LocalConsortium() as consortium:
        consortium.start(directory, banks)
        simulation = simulate(banks, cards=800, days=30)
        running = consortium.wait_until_ready()
        clients = [Client(node.url, Path(node.token_file)) for node in running.nodes]
        nodes = Nodes(directory, running, clients, simulation)
        for bank_index, table in enumerate(simulation.banks):
            nodes.register(bank_index, "rows", table)
        yield nodes
