"""Every Python name that the docs of release 1 show still resolves."""

import ast
import inspect
from annotationlib import Format
from pathlib import Path

import pytest

from tests.compatibility.documented_names import DOCUMENTED_NAMES, resolve_name

EXAMPLES = sorted((Path(__file__).parent / "release_1" / "examples").glob("*.txt"))


@pytest.mark.parametrize(("name", "parameters"), DOCUMENTED_NAMES.items(), ids=DOCUMENTED_NAMES)
def test_documented_name_resolves_with_its_parameters(name, parameters):
    value = resolve_name(name)
    if parameters:
        signature = inspect.signature(value, annotation_format=Format.STRING)
        assert [name for name in signature.parameters if name in parameters] == parameters


def test_imports_of_released_examples_resolve():
    names = [
        f"{statement.module}:{alias.name}"
        for path in EXAMPLES
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    ]
    assert "fedledger_node.learning.sums:Doubles" in names
    for name in names:
        resolve_name(name)
