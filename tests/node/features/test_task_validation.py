"""Tasks with inconsistent settings, features or steps."""

import pytest
import tomli_w

from fedledger_node.features.task import Task
from fedledger_registry.errors import InvalidInputError

COLUMNS = {"t": "timestamp", "x": "number", "z": "number", "c": "category"}
HISTORY = {"step": "history", "name": "h", "by": ["c"]}
BUCKET = {"step": "bucket", "of": "x"}
PCA = {"step": "pca", "name": "p", "of": ["x", "z"]}


def make_task(**overrides):
    defaults = {"label": "y", "columns": COLUMNS, "features": ["x"]}
    return Task.from_toml(tomli_w.dumps(defaults | overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"label_time": "known"}, "label_time: requires time"),
        ({"label_delay": "7d"}, "label_delay: requires time"),
        ({"time": "t", "unlabelled": "genuine"}, "'genuine' requires label_delay"),
        ({"features": "x"}, "features: Input should be a valid"),
    ],
)
def test_inconsistent_setting_is_rejected(overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        make_task(**overrides)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"name": "x", "encode": "one_hot"}, "'x' is a number"),
        ({"name": "x", "categories": ["a"]}, "'x' is a number"),
        ({"name": "x", "encode": "cyclic"}, "'x' needs a period"),
        ({"name": "c", "encode": "bins"}, "'c' is a category"),
    ],
)
def test_encoding_must_match_column_kind(feature, message):
    with pytest.raises(InvalidInputError, match=f"features.0: {message}"):
        make_task(features=[feature])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"step": "age", "of": "t"}], "requires at, or a time column"),
        ([BUCKET], "either width or edges"),
        ([BUCKET | {"width": 1, "edges": [1]}], "either width or edges"),
        ([BUCKET | {"edges": [2, 1]}], "edges must be strictly increasing"),
        ([BUCKET | {"edges": [1, 1]}], "edges must be strictly increasing"),
        ([BUCKET | {"width": 1, "name": "z"}], "there is a column 'z' already"),
        ([HISTORY | {"statistics": ["mean"], "windows": ["1d"]}], "mean requires of"),
        ([HISTORY | {"statistics": ["count"]}], "at least one duration"),
        ([HISTORY | {"statistics": ["fraud_rate"], "windows": ["1d"]}], "requires delay"),
        ([{"step": "match", "name": "m", "of": ["x", "c"]}], "x and c must have the same kind"),
        ([PCA | {"components": 3}], "no fewer than components"),
        ([PCA | {"of": ["x", "x"]}], "distinct columns"),
        ([PCA, BUCKET | {"of": "p_1", "width": 1}], r"steps.1 \(bucket\): 'p_1' is fitted jointly"),
    ],
)
def test_invalid_step_is_rejected(steps, message):
    with pytest.raises(InvalidInputError, match=message):
        make_task(steps=steps)
