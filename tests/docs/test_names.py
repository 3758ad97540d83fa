"""The commands, options, imports and paths in the pages exist, even in blocks that never run."""

import ast
import re
import shlex
from itertools import groupby

import pytest
import typer.main

from fedledger.cli.main import app
from fedledger_node.learning.families import FAMILIES
from tests.support.markdown import PAGES, list_blocks, list_code, read_prose
from tests.support.paths import PROJECT_ROOT

ROOT_COMMAND = typer.main.get_command(app)


def resolve_command(arguments):
    """Return the command that `arguments` select, its context, and the remaining arguments."""
    command = ROOT_COMMAND
    context = typer.Context(ROOT_COMMAND)
    while hasattr(command, "resolve_command") and arguments and not arguments[0].startswith("-"):
        name, command, arguments = command.resolve_command(context, list(arguments))
        context = typer.Context(command, context, name)
    return command, context, arguments


def assert_valid_invocation(arguments):
    """Assert that `arguments` parse. Values are not converted, since their files do not exist."""
    command, context, arguments = resolve_command(arguments)
    values, unexpected, _ = command.make_parser(context).parse_args(list(arguments))
    missing = [
        parameter.name
        for parameter in command.params
        if parameter.required and values.get(parameter.name) is None
    ]
    assert not unexpected and not missing, (context.command_path, unexpected, missing)


def assert_valid_mention(arguments):
    """Assert that the command and options in `arguments` exist. Required ones may be omitted."""
    command, context, arguments = resolve_command([token for token in arguments if token != "..."])
    option_names = {
        name
        for parameter in command.get_params(context)
        for name in parameter.opts + parameter.secondary_opts
    }
    assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= option_names, context.command_path


def iterate_invocations(script):
    """Yield the arguments of each `fedledger` invocation in the shell `script`."""
    for line in script.replace("\\\n", " ").splitlines():
        if re.search(r"\bfedledger [a-z]", line):
            lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="&|;>")
            lexer.whitespace_split = True
            for _, group in groupby(lexer, lambda token: token[0] in "&|;>"):
                tokens = [token.removeprefix(".venv/bin/") for token in group]
                if "fedledger" in tokens:
                    yield tokens[tokens.index("fedledger") + 1 :]


def iterate_mentions(text):
    """Yield each command that the prose `text` mentions, inline or in a table of subcommands."""
    yield from re.findall(r"`fedledger ([^`]+)`", text)
    table_pattern = r"(?m)^\| `fedledger ([^`]*)\.\.\.` .*\n((?:\|.*\n)+)"
    for prefix, rows in re.findall(table_pattern, text):
        for cell in re.findall(r"(?m)^\|([^|]*)", rows):
            yield from (prefix + span for span in re.findall(r"`([^`]+)`", cell))


@pytest.mark.parametrize("page", PAGES)
def test_documented_commands_and_options_exist(page):
    for _, script in list_blocks(page, "sh", "console", ""):
        for arguments in iterate_invocations(script):
            assert_valid_invocation(arguments)
    for mention in iterate_mentions(read_prose(PAGES[page])):
        assert_valid_mention(mention.split())


@pytest.mark.parametrize(
    "line", ["rund list", "round lst", "round list --limt 3", "round show", "round show 1 2"]
)
def test_invalid_invocation_is_detected(line):
    (arguments,) = iterate_invocations(f"true && fedledger {line} > out.txt  # a comment")
    with pytest.raises(Exception, match=r"No such|round show|requires|issing"):
        assert_valid_invocation(arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if list_code(page, "python")])
def test_documented_imports_exist(page):
    for statement in ast.parse("".join(list_code(page, "python"))).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), {})


@pytest.mark.parametrize("page", PAGES)
def test_documented_source_paths_exist(page):
    """A path is relative to the project, to a source directory or to a package."""
    roots = [PROJECT_ROOT, *PROJECT_ROOT.glob("*/fedledger*")]
    roots += [root.parent for root in roots[1:]]
    paths = re.findall(r"`(?:pytest )?([\w/]+/\w+\.py|tests/[\w/]+)`", read_prose(PAGES[page]))
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_families_page_lists_every_parameter(family):
    table = PAGES["families"].read_text().split("## Parameters")[1].split("\n## ")[0]
    assert set(FAMILIES[family].params.model_fields) <= set(re.findall(r"`(\w+)`", table))
