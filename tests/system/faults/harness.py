"""A consortium whose chain, hub and nodes can each be killed, and restarted on the same port.

Three banks train, and a fourth member only pulls. Each reaches the hub through a `Tap`.
"""

from functools import partial
from itertools import count

from fedledger import AgreementRequest, RoundRequest
from fedledger_deploy.chain.gateway import run_chain
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_node.api.server import NodeSettings, run_node
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.round_journal import RoundJournal
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.hub.client import HubClient
from fedledger_registry.hub.run import run_hub
from fedledger_registry.identity import save_identity
from tests.support.chain import Chain
from tests.support.ports import reserve_port
from tests.support.processes import SECRET, Processes
from tests.support.tap import Tap
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until

ROSTER = ["bank-1", "bank-2", "bank-3"]
BANKS = [*ROSTER, "bank-4"]

_model_numbers = count(1)


class FaultHarness(Processes):
    """Controls the processes "chain", "hub", "region" and those in `BANKS`, and their rounds.

    Attributes:
        taps: The proxy through which each bank sends its vectors, by the bank's name.
        ledger: A ledger client that follows the chain through all restarts.
        hub_url: The hub's own URL, which bypasses the taps.
    """

    def __init__(self, directory):
        super().__init__(directory)
        self.taps = {}
        self._commands = {}

    def start_consortium(self, regional_banks=()):
        """Start all processes, and sign agreement 1. `regional_banks` use a regional hub."""
        self.directory.mkdir(exist_ok=True)
        chain_path = self.directory / "chain"
        chain_url = self._start_process("chain", run_chain, chain_path, self._reserve_address())
        chain = Chain(chain_url, ChainDirectory(chain_path).read_token())
        self.banks = chain.deploy_consortium(len(BANKS))
        self.ledger = self.enter_context(self.banks.ledger)
        consortium_file = self.directory / "consortium.json"
        self.banks.consortium.save(consortium_file)

        hub_config = self._reserve_address()
        self.hub_url = self._start_process(
            "hub", run_hub, consortium_file, self.directory / "hub", hub_config
        )
        if regional_banks:
            region_config = self._reserve_address()
            run_region = partial(run_hub, upstream=self.hub_url)
            self._start_process("region", run_region, consortium_file, None, region_config)

        for name, identity in zip(BANKS, self.banks.members, strict=True):
            region_port = region_config.port if name in regional_banks else None
            self._start_bank(name, identity, hub_config.port, region_port)
        self.create_agreement(ROSTER, max_rounds=10_000)

    def restart(self, name, *patches):
        """Kill the process if it is running, and start it. It calls each of `patches` first."""
        self.kill(name)
        run, *arguments = self._commands[name]
        self._spawn(name, partial(_run_with_patches, patches, run), *arguments)

    def terminate(self, name):
        """Send SIGTERM to the process, and return its exit status."""
        process = self._processes[name]
        process.terminate()
        wait_until(lambda: not process.is_alive(), 2 * DEFAULT_TIMEOUT_SECONDS)
        return process.exitcode

    def read_log(self, name):
        """Return the output of every process that has run under `name`."""
        return (self.directory / f"{name}.log").read_text()

    def create_hub_client(self, member_id):
        """Return a hub client for the member that bypasses the taps."""
        return HubClient(self.hub_url, self.ledger, self.banks.members[member_id - 1])

    def create_roster_agreement(self, **terms):
        """Return the id of a new agreement on a new model, signed by the banks in `ROSTER`."""
        defaults = {
            "model": f"model-{next(_model_numbers)}",
            "task": self.simulation.task.to_toml(),
            "participants": ROSTER,
            "max_rounds_on_same_rows": 10_000,
        }
        request = AgreementRequest(**defaults | terms)
        agreement_id = self.clients["bank-1"].agreements.propose(request).id
        for name in ROSTER:
            self.clients[name].agreements.sign(agreement_id, "rows")
        return agreement_id

    def propose_round(self, agreement=1, proposer="bank-1", **request):
        """Propose a round with the `RoundRequest` fields `request`, and return its id."""
        defaults = {"parameters": {"trees": 3}, "seconds": 180}
        round_request = RoundRequest(agreement=agreement, **defaults | request)
        return self.clients[proposer].rounds.propose(round_request).id

    def run_round_until_step(self, name, step, **request):
        """Return the id of a new round, once the total of `step` is withheld from bank `name`."""
        tap = self.taps[name]
        tap.withhold(step)
        round_id = self.propose_round(**request)
        wait_until(tap.withholding.is_set)
        return round_id

    def finish_round(self, round_id):
        """Return the published round, after checking that no mask was reused or journal left."""
        published = self.clients["bank-3"].rounds.follow(round_id)
        assert not self.find_reused_masks()
        wait_until(lambda: round_id not in self.list_journal_ids())
        return published

    def wait_until_sent(self, round_id, step, names):
        """Wait until each bank in `names` has sent its vector for `step`."""
        wait_until(lambda: all((round_id, step) in self.taps[name].vectors for name in names))

    def get_send_counts(self, name, round_id):
        """Return how many times bank `name` has sent its vector, for each step of the round."""
        tap = self.taps[name]
        return [len(tap.vectors[round_id, step]) for step in range(tap.count_steps(round_id))]

    def list_statements(self, statement_type, round_id):
        """Return the round's statements of `statement_type` that are on the ledger."""
        return [
            record.statement
            for record in self.ledger.sync().records
            if isinstance(record.statement, statement_type) and record.statement.round == round_id
        ]

    def list_journal_ids(self):
        """Return the ids of the rounds for which any bank still has a journal."""
        directories = (NodeDirectory(self.directory / name) for name in BANKS)
        return set().union(*map(RoundJournal.list_round_ids, directories))

    def find_reused_masks(self):
        """Return the (round, step) pairs with a reused mask, for each bank that has any."""
        return {
            name: pairs for name, tap in self.taps.items() if (pairs := tap.find_reused_masks())
        }

    def _start_bank(self, name, identity, hub_port, region_port):
        hub_tap = self.enter_context(Tap(hub_port))
        region_tap = self.enter_context(Tap(region_port)) if region_port else None
        self.taps[name] = region_tap or hub_tap
        directory = NodeDirectory(self.directory / name)
        save_identity(directory.keystore, identity, SECRET)
        consortium = self.banks.consortium.model_copy(update={"hub_url": hub_tap.url})
        consortium.save(directory.consortium_file)
        settings = NodeSettings(
            directory.path,
            SECRET,
            self._reserve_address(),
            regional_hub_url=region_tap.url if region_tap else None,
        )
        self._urls[name] = self._start_process(name, run_node, settings)
        self.clients[name] = self.create_client(name, directory.admin_token_file)

    def _start_process(self, name, run, *arguments):
        self._commands[name] = (run, *arguments)
        return self._spawn(name, run, *arguments)

    def _reserve_address(self):
        return ServerConfig(port=self.enter_context(reserve_port()))


def _run_with_patches(patches, run, *arguments, **options):
    for apply_patch in patches:
        apply_patch()
    run(*arguments, **options)
