"""Export to an MLflow directory, which holds the model file and its loader, and no pickle."""

import os
import tempfile
import warnings
from importlib.metadata import requires, version
from importlib.resources import files
from pathlib import Path
from typing import Any

from fedledger_node.model.file import MODEL_FILE_SUFFIX, Model
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error

_NODE_PACKAGES = ("fedledger_node", "fedledger_registry")


def export_mlflow(model: Model, path: Path, loader: str) -> None:
    """Write a model atomically in MLflow's pyfunc format.

    Args:
        model: The model to export.
        path: The output directory. It must be empty or not exist.
        loader: The import path of the module that defines `_load_pyfunc`. The export holds a copy
            of its package.

    Raises:
        InvalidInputError: `path` is a file or is not empty, or MLflow is not installed.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InvalidInputError(f"{path} exists already.", "Name a new or an empty directory.")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    try:
        import mlflow.pyfunc
    except ImportError:
        raise build_missing_extra_error("mlflow", "An MLflow export needs MLflow.") from None
    content = model.to_bytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as temporary_directory,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings(
            "ignore", ".*input example"
        )  # An example would be a customer's row.
        model_file = Path(temporary_directory, f"model{MODEL_FILE_SUFFIX}")
        model_file.write_bytes(content)
        staging_directory = Path(temporary_directory, "model")
        mlflow.pyfunc.save_model(
            str(staging_directory),
            loader_module=loader,
            data_path=str(model_file),
            # The code is copied, because the name `fedledger` on a public index is not ours.
            code_paths=[str(files(name)) for name in (loader.partition(".")[0], *_NODE_PACKAGES)],
            pip_requirements=_list_pinned_requirements(),
            signature=_build_signature(model),
            metadata={"family": model.family, "digest": compute_sha256(content)},
        )
        staging_directory.chmod(0o700)  # The model may hold the task's category key.
        staging_directory.replace(path)


def _list_pinned_requirements() -> list[str]:
    """Return Fedledger's dependencies with the extra `mlflow`, at their installed versions."""
    from packaging.requirements import Requirement  # MLflow depends on it.

    return [
        f"{requirement.name}=={version(requirement.name)}"
        for requirement in map(Requirement, requires("fedledger") or ())
        if not requirement.marker or requirement.marker.evaluate({"extra": "mlflow"})
    ]


def _build_signature(model: Model) -> Any:
    """Return the MLflow signature that names the task's columns.

    The columns accept any type. The model parses a number or a time from text too, and MLflow would
    reject or convert such a value.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    task = model.scoring_task
    names = dict.fromkeys(task.source_names if task.label else task.columns)
    any_type = AnyType()  # type: ignore[no-untyped-call]
    inputs: list[Any] = [ColSpec(any_type, name, required=name in task.columns) for name in names]
    return ModelSignature(Schema(inputs), Schema([ColSpec("double", "score")]))
