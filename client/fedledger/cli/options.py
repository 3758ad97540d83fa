"""Arguments and options that several commands share, and a decorator that adds a group of them."""

import inspect
import json
from annotationlib import Format
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

type Command = Callable[..., Any]

DEFAULT_FAMILY = "boosted_trees"
DEFAULT_MODE = "joint"


def build_file_option(flag: str, help_text: str, **settings: Any) -> Any:
    """Return the option `flag` for an existing file. `settings` are passed to `typer.Option`."""
    return typer.Option(flag, help=help_text, exists=True, dir_okay=False, **settings)


AgreementArgument = Annotated[int, typer.Argument(metavar="AGREEMENT", help="The agreement's id.")]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]
VersionArgument = Annotated[int, typer.Argument(metavar="VERSION", help="The version number.")]
TransactionsArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="The file of raw transactions to score.")
]

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
LimitOption = Annotated[int, typer.Option("--limit", help="List at most this many entries.")]
BeforeOption = Annotated[
    int | None, typer.Option("--before", help="List only the entries with a lower number.")
]
TaskFileOption = Annotated[
    Path | None, build_file_option("--task", "Read the task from this TOML file.")
]
MappingOption = Annotated[
    Path | None,
    typer.Option("--mapping", help="Map the input's columns to the task's with this TOML file."),
]
HistoryOption = Annotated[
    Path | None,
    typer.Option("--history", help="Use the earlier transactions in this file for card history."),
]
NoHistoryOption = Annotated[
    bool,
    typer.Option("--no-history", help="State that there are no earlier transactions to give."),
]
ScoresFileOption = Annotated[
    Path | None,
    typer.Option("--out", dir_okay=False, help="Write to this file instead of standard output."),
]

DataDirectoryOption = Annotated[
    Path,
    typer.Option(
        "--dir",
        exists=True,
        file_okay=False,
        help="The node's data directory, which holds keystore.json and consortium.json.",
    ),
]
PasswordFileOption = Annotated[
    Path | None,
    build_file_option("--password-file", "Read the password from this file instead of a prompt."),
]

FamilyOption = Annotated[str, typer.Option("--family", help="Train a model of this family.")]
AggregationOption = Annotated[
    str | None,
    typer.Option(
        "--aggregation",
        help="Aggregate with homomorphic or, in averaged mode, with median, trimmed_mean, "
        "multi_krum or norm_clipping.",
    ),
]
EpsilonOption = Annotated[
    float | None,
    typer.Option(
        "--epsilon", min=0.01, max=1000, help="Require differential privacy, with this budget."
    ),
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a hyperparameter, such as trees=200."),
]


def parse_settings(settings: list[str] | None, option_name: str = "--set") -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value that is not valid JSON is kept as a string.

    Args:
        settings: The values of a repeated option.
        option_name: The option to name in an error message.

    Returns:
        The values by key.

    Raises:
        typer.BadParameter: A string has no key or no equals sign.
    """
    parsed = {}
    for setting in settings or ():
        key, separator, value = setting.partition("=")
        if not (key and separator):
            raise typer.BadParameter(f"Write {setting!r} as KEY=VALUE.", param_hint=option_name)
        try:
            parsed[key.strip()] = json.loads(value)
        except ValueError:
            parsed[key.strip()] = value
    return parsed


def drop_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` without the options that the user omitted, whose value is `None`."""
    return {name: value for name, value in values.items() if value is not None}


def read_task_text(task_file: Path) -> str:
    """Validate `task_file`, and return the task as normalized TOML."""
    from fedledger_node.features.task import Task

    return Task.load(task_file).to_toml()


def with_option_group(
    parameter_name: str, factory: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Return a decorator that adds a group of options to a command.

    Args:
        parameter_name: The parameter of the command that receives the result of `factory`. It is
            removed from the signature that Typer sees.
        factory: A function whose parameters are the options to add.
    """
    shared_parameters = _get_parameters(factory)

    def decorate(function: Command) -> Command:
        def run_command(**arguments: Any) -> Any:
            value = factory(**{name: arguments.pop(name) for name in shared_parameters})
            return function(**arguments, **{parameter_name: value})

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in (*_get_parameters(function).values(), *shared_parameters.values())
            if parameter.name != parameter_name
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        run_command.__name__ = function.__name__
        run_command.__doc__ = function.__doc__
        return run_command

    return decorate


def _get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    # Forward references are needed because some annotations are imported only for type checking.
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def read_password(password_file: Path | None, *, confirm: bool = False) -> str:
    """Return the password in `password_file`, or prompt for it, twice if `confirm` is set."""
    if password_file:
        return password_file.read_text().strip()
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=confirm, err=True))
