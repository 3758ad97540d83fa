"""`fedledger score` and `fedledger export`, which read a model file and need no node."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import (
    HistoryOption,
    MappingOption,
    NoHistoryOption,
    ScoresFileOption,
    TransactionsArgument,
)
from fedledger.output import escape_unprintable

if TYPE_CHECKING:
    import polars as pl

    from fedledger_node.features.task import Task
    from fedledger_node.model.file import Model

app = typer.Typer()

ModelFileArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="The Fedledger model file.")
]


class ExportFormat(StrEnum):
    """The formats that `fedledger export` writes."""

    XGBOOST = "xgboost"
    ONNX = "onnx"
    MLFLOW = "mlflow"


@app.command("score")
def score_file(
    model_file: ModelFileArgument,
    transactions_file: TransactionsArgument,
    history_file: HistoryOption = None,
    has_no_history: NoHistoryOption = False,
    mapping_file: MappingOption = None,
    output_file: ScoresFileOption = None,
    include_features: Annotated[
        bool,
        typer.Option(
            "--features",
            help="Also write the feature values, which an XGBoost or ONNX export takes.",
        ),
    ] = False,
) -> None:
    """Write a CSV with each transaction's probability of fraud, in the input's order."""
    reject_input_overwrite(output_file, model_file, transactions_file, history_file, mapping_file)
    model = _load_model(model_file)

    import polars as pl

    from fedledger_node.data.mapping import Mapping
    from fedledger_node.data.reading import read_table

    mapping = Mapping.load(mapping_file) if mapping_file else None
    read_rows = partial(read_table, mapping=mapping, schema=model.scoring_task, allow_empty=True)
    feature_matrix = model.compute_features(
        read_rows(transactions_file), read_rows(history_file) if history_file else None
    )
    scores = pl.DataFrame({"score": model.predictor.scores(feature_matrix)})
    if include_features:
        scores = scores.with_columns(
            pl.Series(f"feature:{feature.name}", values, nan_to_null=True)
            for feature, values in zip(model.pipeline.features, feature_matrix, strict=True)
        )
    write_scores(scores, output_file)
    if not (history_file or has_no_history):
        print_missing_history_warning(model.scoring_task)


@app.command("export")
def export_model(
    model_file: ModelFileArgument,
    export_format: Annotated[ExportFormat, typer.Option("--format", help="Write this format.")],
    output_path: Annotated[
        Path,
        typer.Option(
            "--out",
            help="Write to this file, which for XGBoost must end in .json or .ubj. For MLflow, "
            "name a directory.",
        ),
    ],
) -> None:
    """Export a model. An MLflow export takes raw transactions; the others take features."""
    reject_input_overwrite(output_path, model_file)
    model = _load_model(model_file)
    match export_format:
        case ExportFormat.XGBOOST:
            from fedledger_node.model.to_xgboost import export_xgboost

            export_xgboost(model, output_path)
        case ExportFormat.ONNX:
            from fedledger_node.model.to_onnx import export_onnx

            export_onnx(model, output_path)
        case ExportFormat.MLFLOW:
            from fedledger_node.model.to_mlflow import export_mlflow

            export_mlflow(model, output_path, loader="fedledger.loading")
            remedy = "An MLflow model keeps none, so put the earlier rows in each request."
            print_missing_history_warning(model.scoring_task, remedy)


def write_scores(scores: pl.DataFrame, output_file: Path | None) -> None:
    """Write `scores` as CSV to `output_file` or, if that is `None`, to standard output."""
    from fedledger_registry.storage.files import write_atomically

    if output_file:
        write_atomically(output_file, scores.write_csv().encode())
    else:
        # Python's stream is used, not Polars', so that a broken pipe ends the command silently.
        typer.echo(scores.write_csv(), nl=False)


def print_missing_history_warning(
    task: Task, remedy: str = "Give --history FILE, or --no-history if there is none."
) -> None:
    """If `task` has a history step, print the effect of a missing history and `remedy`."""
    from fedledger.missing_history import describe_missing_history

    if description := describe_missing_history(task):
        typer.echo(escape_unprintable(f"Warning: {description} {remedy}"), err=True)


def reject_input_overwrite(output_path: Path | None, *input_paths: Path | None) -> None:
    """Raise `typer.BadParameter` if `output_path` resolves to one of `input_paths`."""
    if output_path and any(
        path and path.resolve() == output_path.resolve() for path in input_paths
    ):
        message = f"Writing {output_path} would overwrite an input."
        raise typer.BadParameter(message, param_hint="--out")


def _load_model(model_file: Path) -> Model:
    """Load `model_file`. Its container is validated first, before the slow imports."""
    from fedledger_node.model.container import ModelContainer

    container = ModelContainer.load(model_file)

    from fedledger_node.model.file import Model

    return Model.from_container(container)
