"""A bank's real serving services and storage in this process, on a ledger held in memory."""

import time
from contextlib import ExitStack, closing, suppress
from functools import cache
from types import SimpleNamespace

from fedledger_node.access.audit import AuditLog
from fedledger_node.api.server import create_serving_services
from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.proposers import ProposerLog
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.seam import Alone
from fedledger_node.schemas.scoring import ScoreRequest, Scores
from fedledger_node.schemas.serving import ChangeOptions
from fedledger_node.serving.scoring import ScoringService
from fedledger_node.storage import training_tables, version_tables
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.files import ModelFileStore
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_node.versions.catalog import VersionCatalog
from fedledger_node.versions.store import VersionStore
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import FedledgerError
from fedledger_registry.identity import Identity
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import apply_record
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import Domain, LedgerRecord, UnsignedStatement
from tests.support.chain import DeployedConsortium
from tests.system.serving.inputs import create_task, get_rows

_VOTE_TYPES = {"promote": kinds.Promote, "roll_back": kinds.RollBack, "revoke": kinds.Revoke}
_DOMAIN = Domain("ab" * 32, 1, "0x" + "12" * 20)


class MemoryLedger:
    """Applies signed statements with the replay rules, which mirror the contracts."""

    def __init__(self, members):
        founders = [member.to_public(f"bank-{id_}") for id_, member in enumerate(members, 1)]
        hub_address = Identity().address
        self.state = State(
            SimpleNamespace(domain=_DOMAIN, founders=founders, hub_address=hub_address)
        )
        self._time = int(time.time())

    def sync(self):
        return self.state

    def get_time(self):
        return self._time

    def submit(self, signer, statement):
        state = self.state.copy()
        nonce = state.get_next_nonce(signer.address)
        header = (signer.address, nonce, self._time + 60, state.head)
        signed = signer.sign(UnsignedStatement(_DOMAIN, statement, *header))
        transaction = f"0x{len(state.records):064x}"
        apply_record(state, LedgerRecord(signed, self._time, transaction))
        self.state = state
        return transaction


def train_model_file(task, rows, **parameters):
    task = task.with_key()
    plan = Plan.create("boosted_trees", "joint", parameters)
    return train_model(plan, task, prepare(task, rows), Alone()).to_bytes()


@cache
def _get_model_file(extra_column, tree_count):
    return train_model_file(
        create_task(extra_column), get_rows(), trees=tree_count, learning_rate=0.5
    )


class InProcessBank(ExitStack):
    """Bank 1. Bank 2 alone trains and votes, and no background thread runs."""

    swap_timeout = 0

    def __init__(self, directory):
        super().__init__()
        self.directory = NodeDirectory(directory)
        members = [Identity() for _ in range(3)]
        self._consortium = DeployedConsortium(None, members, None, MemoryLedger(members), None)
        self._agreement_ids = {}
        self.serving = _ServingCalls(self)
        self._start()
        self.register("original")

    def publish(self, model, extra_column=None):
        tree_count = 20 - 15 * (len(self._consortium.ledger.state.versions) % 2)
        return self.publish_file(model, _get_model_file(extra_column, tree_count))

    def publish_file(self, model, content, *, is_held=True):
        """Publish `content` under an amended agreement, and return the version's number."""
        agreement_id = self._agreement_ids[model] = self._consortium.create_agreement(
            self._agreement_ids.get(model, 0), model=model, participants=["bank-2"], pull="members"
        )
        if is_held:
            self.versions.save_file(content)
        return self._consortium.publish(agreement_id, compute_sha256(content)).number

    def pass_vote(self, model, action, number, is_own_vote=False):
        state = self._consortium.ledger.state
        self._consortium.submit_as(2, state.vote(_VOTE_TYPES[action], model, number))

    def suspend(self):
        """Have the other two banks suspend this one."""
        vote = kinds.Suspend(member=1, epoch=self._consortium.ledger.state.epoch)
        self._consortium.cast_votes(vote, [2, 3])

    def register(self, variant):
        rows = get_rows()
        variants = {"original": rows, "reversed": rows.reverse(), "broken": rows.drop("amount")}
        self.register_rows(variants[variant])

    def register_rows(self, rows, name="rows"):
        rows.write_parquet(path := self.directory.path / "upload.parquet")
        self.datasets.register(name, [path], None)
        for model in self.services.selector.list_served_models():
            if model in self.services.deployments.list_active_models():
                with suppress(FedledgerError):  # The node's background task would log it.
                    self.services.deployments.refresh(model)

    def restart(self, while_down=None):
        self.close()
        if while_down:
            while_down()
        self._start()
        self.services.selector.refresh()

    def disturb_other_bank(self, _):
        return False

    def score(self, payments, model=None):
        request = ScoreRequest(transactions=payments, model=model)
        return Scores.model_validate(self._scoring.score(request))

    def _start(self):
        directory = self.directory
        ledger = self._consortium.ledger
        identity = self._consortium.members[0]
        member = ledger.state.find_member_by_address(identity.address)
        session = SimpleNamespace(ledger=ledger, identity=identity, member=member)
        self.audit = self.enter_context(closing(AuditLog(directory)))
        self.database = database = self.enter_context(
            closing(NodeDatabase(directory, _DOMAIN.consortium))
        )
        snapshots = SnapshotStore(directory.snapshots)
        self.datasets = DatasetService(snapshots, training_tables.DatasetRepository(database))
        self.versions = VersionStore(session, ModelFileStore(directory))
        catalog = VersionCatalog(
            version_tables.VersionRepository(database),
            version_tables.ChampionRepository(database),
            version_tables.CursorRepository(database),
            _DOMAIN,
        )
        agreements = AgreementStore(
            session,
            training_tables.AgreementRepository(database),
            training_tables.TaskRepository(database),
        )
        proposers = ProposerLog(training_tables.ProposerRepository(database))
        self.services = services = create_serving_services(
            *(directory, database, session, self.datasets, snapshots, agreements, catalog),
            *(self.versions, proposers, self.audit, self),
        )
        self._scoring = ScoringService(
            services.selector, services.deployments, services.pseudonymizer, services.store
        )


class _ServingCalls:
    """The methods of `Client.serving`, as the approver "bo" calls them."""

    def __init__(self, bank):
        self._bank = bank

    def get(self, model):
        self._bank.services.traffic.flush()
        self._bank.services.selector.refresh()
        return self._bank.services.selector.describe_model(model)

    def pin(self, model, number, threshold=None, force=False, **options):
        return self._call("pin_version", model, number, threshold, force, **options)

    def accept(self, model, number, threshold=None, force=False, **options):
        return self._call("accept_version", model, number, threshold, force, **options)

    def unpin(self, model, number, **options):
        return self._call("unpin_version", model, number, **options)

    def refuse(self, model, number, **options):
        return self._call("refuse_version", model, number, **options)

    def allow(self, model, number, **options):
        return self._call("allow_version", model, number, **options)

    def roll_back(self, model, number, **options):
        return self._call("roll_back", model, number, **options)

    def stop(self, model, number, **options):
        return self._call("stop_serving", model, number, **options)

    def _call(self, name, *arguments, **options):
        with self._bank.audit.act_on_behalf_of("bo", name):
            return getattr(self._bank.services.actions, name)(*arguments, ChangeOptions(**options))
