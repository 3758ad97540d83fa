"""Running a node: opening its storage, connecting its services and serving their routes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastapi import FastAPI

from fedledger_node.access.audit import AuditLog
from fedledger_node.access.service import AccessControl
from fedledger_node.access.sign_in import SignInSettings
from fedledger_node.api import access as access_api
from fedledger_node.api import agreements as agreements_api
from fedledger_node.api import datasets as datasets_api
from fedledger_node.api import encrypted as encrypted_api
from fedledger_node.api import evaluations as evaluations_api
from fedledger_node.api import local as local_api
from fedledger_node.api import members as members_api
from fedledger_node.api import models as models_api
from fedledger_node.api import monitoring as monitoring_api
from fedledger_node.api import pages as pages_api
from fedledger_node.api import rounds as rounds_api
from fedledger_node.api import scoring as scoring_api
from fedledger_node.api import serving as serving_api
from fedledger_node.api.app import create_node_app
from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.attestation import EvidenceAttester
from fedledger_node.consortium.keyring import Keyring
from fedledger_node.consortium.proposers import ProposerLog
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.datasets.scheduler import SchedulerConfig
from fedledger_node.datasets.service import DatasetService
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.governance.agreements import AgreementService
from fedledger_node.governance.rules import VotingRuleService
from fedledger_node.governance.voter import AutomaticVoter
from fedledger_node.local.trials import TrialService
from fedledger_node.local.versions import LocalVersionService
from fedledger_node.monitoring.clock import ClockMonitor
from fedledger_node.monitoring.logs import configure_logging
from fedledger_node.monitoring.metrics import NodeMetrics
from fedledger_node.monitoring.readiness import ReadinessCheck
from fedledger_node.monitoring.recalibration import ThresholdRecalibrator
from fedledger_node.monitoring.service import MonitoringService
from fedledger_node.rounds.executor import RoundExecutor
from fedledger_node.rounds.inputs import RoundInputSelector
from fedledger_node.rounds.participation import Participation
from fedledger_node.rounds.preloading import SnapshotPreloader
from fedledger_node.rounds.row_history import RowHistory
from fedledger_node.rounds.schedules import ScheduleService
from fedledger_node.rounds.service import RoundProposer, RoundRunner
from fedledger_node.runtime.background import BackgroundThreads
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.runtime.memory import limit_arenas
from fedledger_node.serving.actions import ServingActions
from fedledger_node.serving.decisions import DecisionLog, LabelService, RetentionPolicy
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.encrypted.service import EncryptedScoringService
from fedledger_node.serving.history import HistoryLoader
from fedledger_node.serving.preloading import ModelPreloader
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.serving.scoring import ScoringService
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.serving.served import ServedVersions
from fedledger_node.serving.sources import DataSources
from fedledger_node.serving.takeover import TakeoverChecker
from fedledger_node.serving.traffic import TrafficMonitor
from fedledger_node.storage import (
    evaluation_tables,
    scoring_tables,
    serving_tables,
    training_tables,
    version_tables,
)
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.files import BaselineModelCache, ModelFileStore, UsageStore
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.scoring_store import ScoringStore, load_scoring_key
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.uploads import UploadStore
from fedledger_node.training.warm_up import warm_up_kernels
from fedledger_node.versions.catalog import VersionCatalog
from fedledger_node.versions.lifecycle import VersionVoting
from fedledger_node.versions.lineage import VersionLineage
from fedledger_node.versions.replication import ArtifactReplicator
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import NotFoundError
from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from fedledger_registry.identity import KeySigner, RandomSecret, Signer
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium

_MAINTENANCE_INTERVAL_SECONDS = 0.5
_MAINTENANCE_ERROR_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class NodeSettings:
    """The options of `fedledger node`."""

    data_directory: Path
    """Holds the keystore, the consortium file and everything that the node stores."""
    secret: str | RandomSecret = field(repr=False)
    """Decrypts the keystore."""
    server_config: ServerConfig = field(default_factory=ServerConfig)
    client_config: ClientConfig = field(default_factory=ClientConfig)
    source_keys: Sequence[str] = ()
    """If any are given, only data files signed by one of these Ed25519 keys are accepted."""
    ldap_settings_file: Path | None = None
    connect_signer: Callable[[str], Signer] | None = None
    """Returns the external signer for an address, if the keystore holds no signing key."""
    payer: KeySigner | None = None
    """A funded account, for a chain that charges for gas."""
    regional_hub_url: str | None = None
    """A regional hub through which this bank's sums are sent."""
    scheduler: SchedulerConfig | None = None
    """The scheduler of a Dask cluster whose workers hold the rows and train on them."""


class ServingServices(NamedTuple):
    """The services that decide what a bank serves, and the state that they share with scoring."""

    selector: VersionSelector
    actions: ServingActions
    deployments: DeploymentCache
    history: HistoryLoader
    traffic: TrafficMonitor
    pseudonymizer: Pseudonymizer
    store: ScoringStore


def issue_admin_token(data_directory: Path) -> Path:
    """Issue another admin token, and return the file that holds it. The node can be running.

    Raises:
        NotFoundError: No node has run in `data_directory`.
    """
    directory = NodeDirectory(data_directory)
    if not directory.access_database.is_file():
        raise NotFoundError(
            f"No node has run in {data_directory}.", "Its first start writes a token."
        )
    with closing(AccessControl(directory)) as access:
        access.create_admin_token(force=True)
    return directory.admin_token_file


def run_node(
    settings: NodeSettings,
    *,
    parent: int | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Run a node until it gets SIGTERM or SIGINT. The chain and the hub need not be up.

    Args:
        settings: The node's options.
        parent: If given, the node also stops when this process is no longer its parent.
        on_ready: Called with the node's URL once it accepts requests.

    Raises:
        ConflictError: Another node is running in the directory.
        InvalidInputError: A stored file is invalid or too new, or the password is wrong.
    """
    limit_arenas()
    configure_logging()
    directory = NodeDirectory(settings.data_directory)
    consortium = Consortium.load(directory.consortium_file)
    ldap_file = settings.ldap_settings_file
    sign_in_settings = SignInSettings.load(ldap_file) if ldap_file else None
    directory.path.chmod(0o700)
    with directory.lock(), ExitStack() as resources:
        keyring = Keyring(directory, settings.secret, settings.connect_signer)
        warm_up_kernels()
        access = resources.enter_context(closing(AccessControl(directory, sign_in_settings)))
        access.create_admin_token()
        ledger = Ledger(
            consortium,
            settings.client_config,
            payer=settings.payer,
            witness=directory.last_head_file,
            checkpoint=directory.ledger_checkpoint,
        )
        resources.enter_context(ledger)
        app = _start_services(settings, directory, keyring, access, ledger, resources)
        serve(
            app, settings.server_config, "node", parent=parent, on_ready=on_ready, log_config=None
        )


def create_serving_services(
    directory: NodeDirectory,
    database: NodeDatabase,
    session: ConsortiumSession,
    datasets: DatasetService,
    snapshots: SnapshotStore,
    agreements: AgreementStore,
    catalog: VersionCatalog,
    versions: VersionStore,
    proposers: ProposerLog,
    audit: AuditLog,
    resources: ExitStack,
) -> ServingServices:
    """Build the services that select and deploy versions. Closing `resources` flushes them."""
    pseudonymizer = Pseudonymizer(load_scoring_key(directory))
    store = resources.enter_context(closing(ScoringStore(directory)))
    decision_rows = scoring_tables.DecisionRepository(store)
    event_rows = scoring_tables.EventRepository(store)
    history = HistoryLoader(
        datasets, agreements, pseudonymizer, event_rows, store.lock, directory.path
    )
    settings_rows = scoring_tables.SettingsRepository(store)
    threshold_rows = serving_tables.ThresholdRepository(database)
    served = ServedVersions(
        session,
        catalog,
        versions,
        version_tables.PinRepository(database),
        version_tables.RefusalRepository(database),
        version_tables.ServingHistoryRepository(database),
    )
    deployed_snapshot_rows = serving_tables.DeployedSnapshotRepository(database)
    sources = DataSources(datasets, snapshots, history, deployed_snapshot_rows)
    traffic = TrafficMonitor(serving_tables.PaymentKeyRepository(database), decision_rows)
    resources.callback(traffic.flush)
    deployments = DeploymentCache(
        served, sources, history, pseudonymizer, traffic, settings_rows, threshold_rows
    )
    checker = TakeoverChecker(served, deployments, sources, datasets, traffic, threshold_rows)
    default_model_rows = serving_tables.DefaultModelRepository(database)
    selector = VersionSelector(
        served, deployments, sources, checker, traffic, default_model_rows, audit
    )
    actions = ServingActions(selector, served, deployments, proposers)
    return ServingServices(selector, actions, deployments, history, traffic, pseudonymizer, store)


def _start_services(
    settings: NodeSettings,
    directory: NodeDirectory,
    keyring: Keyring,
    access: AccessControl,
    ledger: Ledger,
    resources: ExitStack,
) -> FastAPI:
    """Build each service from those that it uses, and start the background work.

    Closing `resources` joins the threads first, and then closes what they use.
    """
    threads = BackgroundThreads()
    watcher = LedgerWatcher(ledger, threads)
    audit = access.audit

    # Membership, data and agreements.
    database = resources.enter_context(closing(NodeDatabase(directory, ledger.consortium.id)))
    proposers = ProposerLog(training_tables.ProposerRepository(database))
    session = ConsortiumSession(
        keyring, ledger, proposers, settings.client_config, settings.regional_hub_url
    )
    resources.callback(session.close)
    uploads = UploadStore(directory)
    snapshots = SnapshotStore(directory.snapshots, settings.source_keys, bool(settings.scheduler))
    dataset_rows = training_tables.DatasetRepository(database)
    datasets = DatasetService(snapshots, dataset_rows, settings.scheduler)
    resources.callback(datasets.close)
    agreement_rows = training_tables.AgreementRepository(database)
    task_rows = training_tables.TaskRepository(database)
    agreements = AgreementStore(session, agreement_rows, task_rows)
    agreement_service = AgreementService(session, datasets, agreements)

    # The model registry.
    round_rows = training_tables.RoundRepository(database)
    local_plan_rows = version_tables.LocalPlanRepository(database)
    versions = VersionStore(session, ModelFileStore(directory))
    catalog = VersionCatalog(
        version_tables.VersionRepository(database),
        version_tables.ChampionRepository(database),
        version_tables.CursorRepository(database),
        ledger.state.domain,
    )
    lineage = VersionLineage(ledger, versions, round_rows, local_plan_rows)
    voting = VersionVoting(session, proposers)
    push_rows = version_tables.PushRepository(database)
    replicator = ArtifactReplicator(session, agreements, versions, push_rows)
    local_versions = LocalVersionService(session, datasets, agreements, versions, local_plan_rows)
    trial_rows = version_tables.TrialRepository(database)
    trials = TrialService(session, agreements, local_versions, trial_rows)

    # Evaluation, rounds and votes.
    evaluations = EvaluationService(
        session,
        datasets,
        agreements,
        versions,
        lineage,
        BaselineModelCache(directory),
        evaluation_tables.BudgetRepository(database),
        evaluation_tables.EvaluationRepository(database),
        evaluation_tables.JointEvaluationRepository(database),
    )
    row_history = RowHistory(directory, session, datasets, agreements, round_rows)
    snapshot_preloader = SnapshotPreloader(ledger, datasets, agreements, round_rows)
    usage_store = UsageStore(directory)
    create_participation = partial(
        Participation,
        session=session,
        agreements=agreements,
        versions=versions,
        lineage=lineage,
        selector=RoundInputSelector(ledger, datasets, evaluations, row_history),
        executor=RoundExecutor(datasets, evaluations),
        repository=round_rows,
        usage_store=usage_store,
    )
    runner = RoundRunner(directory, session, round_rows, threads, create_participation)
    proposer = RoundProposer(session, agreements, lineage)
    schedule_rows = training_tables.ScheduleRepository(database)
    schedules = ScheduleService(
        ledger, datasets, agreements, proposer, audit, schedule_rows, round_rows
    )
    rule_rows = evaluation_tables.RuleRepository(database)
    rules = VotingRuleService(evaluations, rule_rows, evaluation_tables.VerdictRepository(database))
    voter = AutomaticVoter(session, datasets, rules, voting, audit, runner.is_round_running)

    # The payment path.
    serving = create_serving_services(
        directory,
        database,
        session,
        datasets,
        snapshots,
        agreements,
        catalog,
        versions,
        proposers,
        audit,
        resources,
    )
    selector, serving_actions, deployments, history, traffic, pseudonymizer, store = serving
    decision_rows = scoring_tables.DecisionRepository(store)
    event_rows = scoring_tables.EventRepository(store)
    scoring = ScoringService(selector, deployments, pseudonymizer, store)
    preloader = ModelPreloader(selector, deployments, access.tokens.has_scorer_token)
    decisions = DecisionLog(catalog, versions, pseudonymizer, decision_rows)
    label_rows = scoring_tables.LabelRepository(store)
    labels = LabelService(pseudonymizer, history, decision_rows, label_rows, event_rows)
    retention = RetentionPolicy(decision_rows, deployments.get_retention_days, ledger.get_time)

    # Monitoring.
    recalibrator = ThresholdRecalibrator(selector, deployments, evaluations, audit)
    monitoring = MonitoringService(
        datasets, agreements, selector, deployments, history, decision_rows
    )
    readiness = ReadinessCheck(selector, deployments, preloader, store)
    clock = ClockMonitor(session)
    metrics = NodeMetrics(
        ledger,
        watcher,
        selector,
        deployments,
        monitoring,
        decision_rows,
        readiness,
        clock,
        threads,
        runner.is_round_running,
    )

    resources.callback(threads.close, interrupt=runner.cancel_all)
    watcher.add_listener("rounds", runner.on_ledger_update)
    watcher.add_listener("replication", replicator.on_ledger_update)
    watcher.add_listener("version selection", selector.on_ledger_update)
    watcher.add_listener("trials", trials.on_ledger_update)
    watcher.add_listener("schedules", schedules.on_ledger_update)
    watcher.add_listener("attestation", EvidenceAttester(session).on_ledger_update)
    watcher.add_listener("automatic votes", voter.on_ledger_update)
    for name, function in {
        "decision flush": store.flush,
        "traffic flush": traffic.flush,
        "model refresh": preloader.refresh_models,
        "model preload": preloader.preload_models,
        "history pruning": lambda: history.prune_event_stores(deployments.get_retention_days()),
        "clock check": clock.log_change,
        "snapshot preload": snapshot_preloader.preload_if_changed,
        "retention": retention.prune_batch,
        "recalibration": recalibrator.recalibrate_if_due,
    }.items():
        threads.run_periodically(
            name,
            function,
            interval=_MAINTENANCE_INTERVAL_SECONDS,
            error_interval=_MAINTENANCE_ERROR_INTERVAL_SECONDS,
        )

    routers = [
        scoring_api.create_router(selector, deployments, decisions, labels),
        members_api.create_router(session, watcher),
        datasets_api.create_router(datasets, uploads, deployments.list_scoring_readers),
        agreements_api.create_router(ledger, watcher, agreements, agreement_service),
        rounds_api.create_router(ledger, watcher, proposer, runner, usage_store),
        models_api.create_version_router(ledger, watcher, versions, replicator),
        local_api.create_router(ledger, watcher, versions, local_versions, trials, uploads),
        models_api.create_vote_router(session, watcher, versions, voting, rules),
        serving_api.create_router(watcher, selector, serving_actions),
        encrypted_api.create_router(EncryptedScoringService(selector)),
        evaluations_api.create_router(watcher, evaluations, rules, recalibrator),
        monitoring_api.create_router(selector, monitoring, schedules),
        monitoring_api.create_probe_router(metrics, readiness),
        pages_api.create_page_router(has_ldap=access.ldap is not None),
        pages_api.create_statement_router(watcher),
        access_api.create_router(access),
    ]
    return create_node_app(scoring, routers, access, metrics.requests)
