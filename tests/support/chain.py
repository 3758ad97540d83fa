"""A real embedded chain with consortia on it, for any test.

The gateway runs in a thread of this process, with Anvil as a child process. One chain can hold any
number of consortia. Member `n` on a ledger is `banks.members[n - 1]`, named `bank-n`.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fedledger_deploy.chain.gateway import run_chain
from fedledger_deploy.contracts.deployment import deploy
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.replay.policy import Policy
from fedledger_registry.statements import kinds


@dataclass
class DeployedConsortium:
    """A deployed consortium, with every member's keys and one ledger client."""

    consortium: Consortium
    members: list[Identity]
    hub: Identity
    ledger: Ledger
    chain: Chain

    def create_client(self, **options):
        """Return another client of the same ledger."""
        return Ledger(self.consortium, payer=self.chain.payer(), **options)

    def submit_as(self, member_id, *statements):
        """Submit `statements` as the member `member_id`, and return the transaction's hash."""
        return self.ledger.submit(self.members[member_id - 1].signer, *statements)

    def create_policy(self, **terms):
        """Return a policy for all active members, with `terms` overriding the defaults."""
        state = self.ledger.sync()
        defaults = {
            "model": "fraud",
            "participants": state.get_member_names(state.active_member_ids),
            "task": compute_sha256(b"task"),
            "expires": datetime.now(UTC) + timedelta(days=30),
        }
        return Policy(**defaults | terms)

    def create_agreement(self, amends=0, **terms):
        """Return the id of a new agreement with the policy `terms`, signed by all participants."""
        policy = self.create_policy(**terms)
        member_ids = [self.ledger.state.get_member_by_name(name).id for name in policy.participants]
        transaction = self.submit_as(
            member_ids[0], self.ledger.state.build_proposal(policy, amends)
        )
        agreement = self.ledger.state.get_agreement_by_transaction(transaction)
        for member_id in member_ids:
            self.submit_as(member_id, kinds.SignAgreement(agreement.id, agreement.digest))
        return agreement.id

    def propose_round(self, agreement, plan="{}", join_timeout=300, round_timeout=1200):
        """Return the id of a new round under `agreement`. The deadlines are in seconds."""
        now = self.ledger.get_time()
        proposal = kinds.ProposeRound(agreement, plan, now + join_timeout, now + round_timeout)
        proposer_id = min(self.ledger.state.get_agreement(agreement).participants)
        transaction = self.submit_as(proposer_id, proposal)
        return self.ledger.state.get_round_by_transaction(transaction).id

    def start_round(self, agreement, **options):
        """Return the id of a new round that all participants have joined with dummy keys."""
        round_id = self.propose_round(agreement, **options)
        for member_id in sorted(self.ledger.state.get_round(round_id).participants):
            round_key = compute_sha256(b"%d" % member_id)
            self.submit_as(member_id, kinds.Join(round_id, round_key, compute_sha256(b"rows")))
        return round_id

    def publish(self, agreement, digest, **options):
        """Run a round in which all members submit `digest`, and return its version."""
        round_id = self.start_round(agreement, **options)
        for member_id in self.ledger.state.get_round(round_id).roster:
            contribution = compute_sha256(b"%d" % member_id)
            transaction = self.submit_as(member_id, kinds.Push(round_id, contribution, digest))
        return self.ledger.state.get_version_by_transaction(transaction)

    def cast_votes(self, vote, voters=None):
        """Cast `vote` as each of `voters`, by default the first majority of active members."""
        state = self.ledger.state
        for member_id in voters or sorted(state.active_member_ids)[: state.majority]:
            self.submit_as(member_id, vote)


@dataclass
class Chain:
    """The URL and the token of a running chain."""

    url: str
    token: str | None
    payer: Callable[[], KeySigner | None] = lambda: None
    """Returns a new funded account if the chain charges for gas."""

    @property
    def server_config(self):
        """The server settings that restart the chain on the same port."""
        return ServerConfig(port=int(self.url.rpartition(":")[2]))

    def deploy_consortium(
        self, members=3, *, hub=None, hub_url="http://127.0.0.1:1", client_config=None
    ):
        """Deploy a consortium of `members`, which is a count or a list of identities."""
        if isinstance(members, int):
            members = [Identity() for _ in range(members)]
        hub = hub or Identity()
        founders = [member.to_public(f"bank-{id_}") for id_, member in enumerate(members, 1)]
        options = {"client_config": client_config, "payer": self.payer()}
        consortium = deploy(
            self.url, founders, hub_url, hub.address, rpc_token=self.token, **options
        )
        return DeployedConsortium(consortium, members, hub, Ledger(consortium, **options), self)


@contextmanager
def run_test_chain(directory, server_config=None, max_ledgers=1000):
    """Yield an embedded chain that stores its data in `directory`."""
    ready = queue.Queue()
    stop = threading.Event()

    def serve_chain():
        try:
            run_chain(
                directory,
                server_config or ServerConfig(),
                max_ledgers=max_ledgers,
                stop=stop,
                on_ready=ready.put,
            )
        except Exception as error:
            ready.put(error)

    thread = threading.Thread(target=serve_chain, daemon=True)
    thread.start()
    try:
        url = ready.get(timeout=120)
        if isinstance(url, Exception):
            raise url
        yield Chain(url, (directory / "token").read_text().strip())
    finally:
        stop.set()
        thread.join()
