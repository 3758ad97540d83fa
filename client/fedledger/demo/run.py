"""The demo's steps. After the services have started, it uses only the nodes' REST API."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl
from rich.progress import Progress

from fedledger.client import Client
from fedledger.demo.inputs import DemoInputs, DemoSource, load_demo_inputs
from fedledger.demo.pages import write_report
from fedledger.demo.result import AveragePrecisions, DemoResult, Timings
from fedledger.demo.storage import RunDirectory, get_upload_file
from fedledger.output import escape_unprintable
from fedledger.progress import add_round_progress_bar, create_progress
from fedledger_deploy.local.consortium import LocalConsortium, LocalNode
from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.schemas.agreements import AgreementInfo, AgreementRequest
from fedledger_node.schemas.rounds import RoundInfo, RoundRequest
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.ranking import compute_average_precision
from fedledger_node.training.plan import Plan, get_default_bounds
from fedledger_node.training.private import remove_history_steps
from fedledger_registry.errors import ConflictError
from fedledger_registry.replay.policy import Bound
from fedledger_registry.storage.files import write_atomically

_MODEL_NAME = "fraud"
_TRAINING_DATASET = "transactions"
_TEST_DATASET = "later"


def run_demo(
    consortium: LocalConsortium,
    source: DemoSource,
    plan: Plan,
    epsilon: float | None,
    bank_count: int,
    output_directory: Path,
    start_time: float,
) -> DemoResult:
    """Start the consortium, then train, promote and evaluate one model.

    Args:
        consortium: The consortium to start. The caller stops it.
        source: The input files and column names.
        plan: The family, mode and hyperparameters of the round.
        epsilon: The differential privacy budget, or `None` for no differential privacy.
        bank_count: The number of banks.
        output_directory: The directory in which this run's directory is created.
        start_time: The `perf_counter` value from which the timings are measured.

    Returns:
        The paths of the output files, the metrics and the timings.

    Raises:
        FedledgerError: The input is invalid, or a step fails at a node.
    """
    inputs = load_demo_inputs(source, bank_count)
    if epsilon and not source.task and (task := remove_history_steps(inputs.task)) != inputs.task:
        note = "Card history is omitted: with it, one transaction would change other rows too."
        inputs = replace(inputs, task=task, notes=[*inputs.notes, note])
    for note in inputs.notes:
        print(escape_unprintable(note), file=sys.stderr)
    run_directory = RunDirectory.create(output_directory)
    consortium.start(run_directory.path, bank_count)
    task_file = source.task or _write_task(inputs.task, run_directory)

    with create_progress() as progress:
        startup_task = progress.add_task(
            "Starting the chain, the hub and the banks", total=bank_count
        )
        running = consortium.wait_until_ready()
        progress.advance(startup_task, bank_count)
        clients = [Client(node.url, Path(node.token_file)) for node in running.nodes]
        agreement = _create_signed_agreement(
            progress, clients, inputs, plan, epsilon, run_directory
        )

        request = RoundRequest(agreement=agreement.id, **plan.model_dump(exclude={"format"}))
        on_progress = add_round_progress_bar(progress, "Training together")
        proposal_time = perf_counter()
        round_info = clients[0].rounds.follow(clients[0].rounds.propose(request).id, on_progress)
        publication_time = perf_counter()

        assert round_info.version and round_info.digest and round_info.published
        content = clients[-1].models.download(_MODEL_NAME, round_info.version)
        write_atomically(run_directory.model_file, content)
        promotion_transaction = _promote_version(clients, running.nodes, round_info.version)
        write_atomically(run_directory.evidence_file, clients[0].models.evidence(_MODEL_NAME))
        average_precisions = _compare_with_own_models(
            progress, clients, round_info, Model.from_bytes(content), inputs, run_directory
        )
        write_report(
            run_directory.report_file, running.nodes, _MODEL_NAME, simulated=not source.files
        )

    return DemoResult(
        digest=round_info.digest,
        model_file=str(run_directory.model_file),
        task_file=str(task_file),
        evidence_file=str(run_directory.evidence_file),
        report_file=str(run_directory.report_file),
        consortium=running.consortium,
        simulated=not source.files,
        rows=[table.height for table in inputs.banks],
        average_precision=average_precisions,
        seconds=Timings(
            total=perf_counter() - start_time,
            published=publication_time - start_time,
            round=publication_time - proposal_time,
        ),
        transactions={
            "agreement": agreement.proposed.transaction,
            "proposal": round_info.proposed.transaction,
            "publication": round_info.published.transaction,
            "promotion": promotion_transaction,
        },
        nodes=running.nodes,
    )


def _write_task(task: Task, run_directory: RunDirectory) -> Path:
    """Write `task` to the shared task file, and return its path.

    An existing file with other content may have been edited, so it is moved, not overwritten.
    """
    path = run_directory.task_file
    content = task.to_toml().encode()
    if path.exists() and path.read_bytes() != content:
        path.replace(run_directory.previous_task_file)
        print(
            escape_unprintable(f"Moved the earlier {path} to {run_directory.path}."),
            file=sys.stderr,
        )
    write_atomically(path, content)
    return path


def _create_signed_agreement(
    progress: Progress,
    clients: list[Client],
    inputs: DemoInputs,
    plan: Plan,
    epsilon: float | None,
    run_directory: RunDirectory,
) -> AgreementInfo:
    """Propose an agreement that allows `plan`, and have each bank register its rows and sign."""
    bounds = {}
    for name, default_bound in get_default_bounds([plan.family]).items():
        value = getattr(plan.params, name, None) or default_bound.min
        bounds[name] = Bound(min=min(default_bound.min, value), max=max(default_bound.max, value))
    agreement = clients[0].agreements.propose(
        AgreementRequest(
            model=_MODEL_NAME,
            task=inputs.task.to_toml(),
            families=[plan.family],
            modes=[plan.mode],
            aggregations=[plan.aggregation] if plan.aggregation else [],
            updates_visible=plan.updates_visible,
            bounds=bounds,
            epsilon=epsilon,
            max_rounds_on_same_rows=100,  # The demo's user holds every bank's rows anyway.
            blur=min(plan.params.blur, 1),
        )
    )

    def register_and_sign(client: Client, table: pl.DataFrame) -> None:
        _register_dataset(client, _TRAINING_DATASET, table, run_directory)
        client.agreements.sign(agreement.id, _TRAINING_DATASET, hold_back=0)

    _run_for_each_bank(
        progress, "Registering data and signing", register_and_sign, clients, inputs.banks
    )
    return agreement


def _register_dataset(
    client: Client, name: str, table: pl.DataFrame, run_directory: RunDirectory
) -> None:
    with tempfile.TemporaryDirectory(dir=run_directory.path) as temporary_directory:
        file = get_upload_file(Path(temporary_directory), name)
        table.write_parquet(file, compression="lz4", statistics=False)
        client.datasets.register(name, [file])


def _promote_version(clients: list[Client], nodes: list[LocalNode], version: int) -> str:
    """Vote at each bank until `version` is promoted, and return the deciding transaction's hash.

    The votes use a separate approver token, because the admin who proposed the round cannot approve
    it.
    """
    for admin, node in zip(clients, nodes, strict=True):
        issued = admin.access.issue("demo approver", ["approver"], seconds=600)
        with Client(node.url, issued.token) as approver:
            if approver.models.promote(_MODEL_NAME, version).carried:
                break
    return clients[0].models.decisions(_MODEL_NAME)[-1].transaction


def _compare_with_own_models(
    progress: Progress,
    clients: list[Client],
    round_info: RoundInfo,
    model: Model,
    inputs: DemoInputs,
    run_directory: RunDirectory,
) -> AveragePrecisions:
    """Evaluate the version at each bank, then compare it with the banks' own models."""
    version = round_info.version or 0

    def evaluate_at_bank(client: Client, test_table: pl.DataFrame) -> Model:
        if test_table.height:
            _register_dataset(client, _TEST_DATASET, test_table, run_directory)
            client.agreements.sign(
                round_info.agreement, _TRAINING_DATASET, test_dataset=_TEST_DATASET
            )
            with suppress(ConflictError):  # Raised if these rows have no fraud.
                client.evaluations.run(_MODEL_NAME, version)
        return Model.from_bytes(client.evaluations.own_model(_MODEL_NAME, version))

    own_models = _run_for_each_bank(
        progress,
        "Training each bank alone, to compare",
        evaluate_at_bank,
        clients,
        inputs.bank_tests,
    )
    global_precision, *own_precisions = _compute_average_precisions([model, *own_models], inputs)
    return AveragePrecisions(global_model=global_precision, alone=own_precisions)


def _compute_average_precisions(models: list[Model], inputs: DemoInputs) -> list[float]:
    """Return each model's average precision on all test rows, scored as their banks would."""
    bank_rows = inputs.prepare_test_rows()
    labels = np.concatenate([rows.labels for rows in bank_rows])

    def compute_scores(model: Model) -> Doubles:
        matrices = map(model.pipeline.transform, bank_rows)
        return np.concatenate([model.predictor.scores(matrix) for matrix in matrices])

    return [compute_average_precision(compute_scores(model), labels) for model in models]


def _run_for_each_bank[T](
    progress: Progress,
    description: str,
    function: Callable[..., T],
    *argument_lists: Sequence[object],
) -> list[T]:
    """Map `function` over `argument_lists` in threads, with a progress bar."""
    pool = ThreadPoolExecutor()
    try:
        return list(
            progress.track(
                pool.map(function, *argument_lists), len(argument_lists[0]), description=description
            )
        )
    finally:
        # The threads are not joined: after Ctrl-C they are blocked in requests to the nodes, which
        # are stopped only when this call has returned.
        pool.shutdown(wait=False, cancel_futures=True)
