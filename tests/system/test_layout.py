"""Layout rules that import-linter cannot express."""

import ast
import importlib
import re
from functools import cache
from pathlib import Path

import grimp
import pytest

from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_deploy.storage.local import LocalConsortiumDirectory
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.storage.hub import HubPaths
from tests.support.paths import PROJECT_ROOT

SOURCE_ROOTS = [PROJECT_ROOT / name for name in ("client", "deploy", "node", "registry")]
LAYOUT_TYPES = [ChainDirectory, HubPaths, LocalConsortiumDirectory, NodeDirectory]

SQL_PATTERN = re.compile(
    r"""\b(SELECT\s.+\sFROM\s | (INSERT(\sOR\s\w+)?|REPLACE)\sINTO\s | UPDATE\s.+\sSET\s
    | DELETE\sFROM\s | (CREATE|DROP|ALTER)\s(\w+\s)?(TABLE|INDEX|TRIGGER|VIEW)\s | PRAGMA\s
    | VACUUM\b)""",
    re.VERBOSE | re.DOTALL,
)
SQL_METHODS = {"execute", "executemany", "executescript"}
PATH_FUNCTIONS = {"Path", "PurePath", "joinpath", "with_name", "glob", "rglob", "open"}


def list_modules(*, in_storage):
    """Return the source files that are, or are not, in a `storage` package, by module name."""
    return {
        ".".join(parts): path
        for root in SOURCE_ROOTS
        for path in sorted(root.glob("fedledger*/**/*.py"))
        if ("storage" in (parts := path.relative_to(root).with_suffix("").parts)) == in_storage
    }


@cache
def collect_stored_names():
    """Return the names in the layout objects' paths and in storage modules' file constants."""
    names = set()
    for layout_type in LAYOUT_TYPES:
        layout = layout_type(Path())
        for value in (getattr(layout, attribute) for attribute in dir(layout)):
            if isinstance(value, Path):
                names.update(value.parts)
    for module_name in list_modules(in_storage=True):
        for constant, value in vars(importlib.import_module(module_name)).items():
            if constant.endswith(("_FILE", "_NAME")) and isinstance(value, str):
                names.add(value)
    return frozenset(names)


def get_called_name(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    return None


def iter_string_literals(node, parent=None):
    """Yield the text, the node and the parent of each string except docstrings and help texts."""
    if isinstance(node, ast.keyword) and node.arg == "help":
        return
    if isinstance(node, ast.JoinedStr):
        parts = (part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        yield "".join(parts), node, parent
        children = [part for part in node.values if not isinstance(part, ast.Constant)]
    else:
        children = ast.iter_child_nodes(node)
    is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
    if is_string and not isinstance(parent, ast.Expr):
        yield node.value, node, parent
    for child in children:
        yield from iter_string_literals(child, node)


def find_sql(source):
    """Return the line number and the text of each SQL string in `source`."""
    return [
        (node.lineno, text)
        for text, node, parent in iter_string_literals(ast.parse(source))
        if SQL_PATTERN.search(text)
        or (get_called_name(parent) in SQL_METHODS and parent.args[:1] == [node])
    ]


def find_stored_names(source):
    """Return the line number and the name of each stored file that `source` spells.

    A name without punctuation, such as `hub` or `models`, has other meanings. It counts only in a
    string that is used as a path.
    """
    matches = []
    for text, node, parent in iter_string_literals(ast.parse(source)):
        is_path = get_called_name(parent) in PATH_FUNCTIONS or (
            isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Div)
        )
        words = {word.rstrip(".") for word in re.findall(r"[\w.+-]+", text)}
        names = words & collect_stored_names()
        matches += [(node.lineno, name) for name in sorted(names) if is_path or not name.isalpha()]
    return matches


@pytest.mark.parametrize("find_violations", [find_sql, find_stored_names])
def test_only_storage_packages_know_stored_formats(find_violations):
    violations = [
        f"{path.relative_to(PROJECT_ROOT)}:{line_number}: {text}"
        for path in list_modules(in_storage=False).values()
        for line_number, text in find_violations(path.read_text())
    ]
    assert not violations, "\n".join(violations)


def test_scan_covers_every_source_package():
    packages = {name.partition(".")[0] for name in list_modules(in_storage=False)}
    assert packages == {"fedledger", "fedledger_deploy", "fedledger_node", "fedledger_registry"}


@pytest.mark.parametrize(
    ("find_violations", "module_name"),
    [
        (find_sql, "fedledger_node.storage.node_database"),
        (find_sql, "fedledger_registry.storage.hub"),
        (find_stored_names, "fedledger_node.storage.directory"),
        (find_stored_names, "fedledger_deploy.storage.chain_directory"),
    ],
)
def test_storage_module_would_fail_in_another_package(find_violations, module_name):
    assert find_violations(list_modules(in_storage=True)[module_name].read_text())


@pytest.mark.parametrize(
    "source",
    [
        'sql = "SELECT id FROM rounds"',
        'sql = f"SELECT {columns} FROM {table}"',
        'sql = "UPDATE tokens " "SET revoked_at = ?"',
        'database.run("INSERT OR IGNORE INTO tasks VALUES (?, ?)")',
        'SCHEMA = """\nCREATE TEMP TABLE cards (key BLOB)"""',
        'connection.execute("select 1")',
    ],
)
def test_sql_is_detected(source):
    assert len(find_sql(source)) == 1


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ('KEYSTORE = "keystore.json"', "keystore.json"),
        ('print(f"Wrote {directory}/admin.token.")', "admin.token"),
        ('path = directory / "scoring"', "scoring"),
        ('path = Path(directory, "totals")', "totals"),
        ('archive.read("manifest.json")', "manifest.json"),
        ("text = f\"{directory / 'journal'}\"", "journal"),
    ],
)
def test_stored_name_is_detected(source, name):
    assert find_stored_names(source) == [(1, name)]


@pytest.mark.parametrize(
    "source",
    [
        'def run():\n    """Run SELECT id FROM rounds on node.sqlite."""',
        'option = typer.Option(help="Write DIR/admin.token.")',
        'client = HttpClient(url, name="hub")',
        'client.request("DELETE", "/v1/models")',
        'message = "Select a version from the list."',
    ],
)
def test_docstrings_help_texts_and_unrelated_words_are_allowed(source):
    assert not find_sql(source)
    assert not find_stored_names(source)


def test_node_import_graph_has_at_most_ten_layers():
    graph = grimp.build_graph("fedledger_node", cache_dir=None)
    packages = graph.find_children("fedledger_node")

    @cache
    def find_longest_chain(importer):
        chains = (
            find_longest_chain(imported)
            for imported in packages - {importer}
            if graph.direct_import_exists(importer=importer, imported=imported, as_packages=True)
        )
        return (importer, *max(chains, key=len, default=()))

    longest_chain = max(map(find_longest_chain, packages), key=len)
    assert 1 < len(longest_chain) <= 10, longest_chain
