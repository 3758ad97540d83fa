"""Loading a model file for scoring in Python, without a node.

MLflow exports store this module's name as their loader, so it cannot be renamed.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedledger.missing_history import warn_if_history_is_missing
from fedledger_node.data.coercion import apply_mapping, coerce_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.schema import normalize_name
from fedledger_node.model.file import Model
from fedledger_registry.errors import InvalidInputError


@dataclass(frozen=True)
class Classifier:
    """A scikit-learn-style classifier of raw transactions in pandas or Polars frames.

    Attributes:
        model: The loaded model file.
        mapping: The mapping from the bank's columns to the task's.
    """

    model: Model
    mapping: Mapping

    @property
    def classes_(self) -> NDArray[np.int64]:
        """The class labels: 0 for legitimate and 1 for fraud."""
        return np.array([0, 1])

    @property
    def feature_names(self) -> list[str]:
        """The names of the model's input features, in order."""
        return [feature.name for feature in self.model.pipeline.features]

    def features(self, frame: Any, history: Any = None) -> NDArray[np.float32]:
        """Compute the input matrix that an XGBoost or ONNX export of the model takes.

        Args:
            frame: Raw transactions.
            history: Earlier transactions, which history features use in addition to `frame`.

        Returns:
            One row for each transaction, and one column for each of `feature_names`.

        Raises:
            InvalidInputError: A frame is not a pandas or Polars frame, or does not match the task.
        """
        warn_if_history_is_missing(self.model.scoring_task, history)
        history_table = None if history is None else self._to_task_table(history)
        return self.model.compute_features(self._to_task_table(frame), history_table).T

    def predict_proba(self, frame: Any, history: Any = None) -> NDArray[np.float64]:
        """Compute each transaction's class probabilities.

        Args:
            frame: Raw transactions.
            history: Earlier transactions, which history features use in addition to `frame`.

        Returns:
            One row for each transaction: the probabilities of legitimate and of fraud.

        Raises:
            InvalidInputError: A frame is not a pandas or Polars frame, or does not match the task.
        """
        scores = self.model.predictor.scores(self.features(frame, history).T)
        return np.column_stack([1 - scores, scores])

    def predict(self, frame: Any, history: Any = None, threshold: float = 0.5) -> NDArray[np.int64]:
        """Return 1 for each row whose fraud probability is at least `threshold`, and otherwise 0.

        `frame` and `history` are as in `predict_proba`.
        """
        return (self.predict_proba(frame, history)[:, 1] >= threshold).astype(np.int64)

    def _to_task_table(self, frame: Any) -> pl.DataFrame:
        task = self.model.scoring_task
        if isinstance(frame, pl.LazyFrame):
            frame = frame.collect()
        if not isinstance(frame, pl.DataFrame):
            if not hasattr(frame, "iloc") or frame.ndim != 2:
                raise InvalidInputError("Give a pandas or a Polars frame with named columns.")
            source_columns = [
                source.column for source in self.mapping.columns.values() if source.column
            ]
            frame = _convert_pandas_frame(
                frame, {normalize_name(name) for name in [*task.source_names, *source_columns]}
            )
        return coerce_table(task, apply_mapping(frame, self.mapping), mapping=self.mapping)


def load_model(path: Path | str, mapping: Path | str | None = None) -> Classifier:
    """Load a model file.

    Args:
        path: The model file.
        mapping: The bank's mapping file, if its columns differ from the task's.

    Returns:
        A classifier that scores in this process.

    Raises:
        FedledgerError: The model file or the mapping file is missing or invalid.
    """
    return Classifier(Model.load(Path(path)), Mapping.load(Path(mapping)) if mapping else Mapping())


def load_model_from_bytes(content: bytes) -> Classifier:
    """Return a classifier for the model file `content`, without a column mapping."""
    return Classifier(Model.from_bytes(content), Mapping())


def _convert_pandas_frame(frame: Any, required_columns: set[str]) -> pl.DataFrame:
    """Convert `frame` to Polars, with values only in `required_columns` (normalized names).

    `pl.from_pandas` is not used because it needs pyarrow and fails on any column of mixed objects.
    """
    columns = []
    for name, column in frame.items():
        if normalize_name(str(name)) not in required_columns:
            # The column is kept, with nulls, so that an error message can list its name.
            values = pl.repeat(None, len(frame), eager=True)
        elif isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            values = pl.Series(column.to_numpy())
        elif isinstance(column.dtype, np.dtype) and column.dtype.kind == "M":
            values = pl.Series(column.to_numpy("datetime64[us]"))
        else:
            objects = column.to_numpy(object, na_value=None).tolist()
            if all(isinstance(value, float | None) for value in objects):
                values = pl.Series(objects, dtype=pl.Float64)
            else:
                values = pl.Series(
                    [None if value is None else str(value) for value in objects], dtype=pl.String
                )
        columns.append(values.alias(str(name)))
    return pl.DataFrame(columns)


@dataclass(frozen=True)
class _MlflowPyfuncModel:
    """The adapter to MLflow's `python_function` interface."""

    classifier: Classifier

    def predict(self, frame: Any, params: object = None) -> NDArray[np.float64]:
        """Return each row's probability of fraud. MLflow's `params` are ignored."""
        return self.classifier.predict_proba(frame)[:, 1]


def _load_pyfunc(path: str) -> _MlflowPyfuncModel:
    """Load the model file at `path`. MLflow looks this function up by name."""
    return _MlflowPyfuncModel(load_model(path))
