"""The entry point: registers the commands, and converts errors to a message and an exit code."""

import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from fedledger.cli import (
    access,
    admin,
    agreements,
    besu,
    chain,
    datasets,
    demo,
    encrypted,
    evaluations,
    hub,
    members,
    model_files,
    models,
    monitoring,
    node,
    rounds,
    scoring,
    serving,
    verify,
)
from fedledger.output import escape_unprintable
from fedledger_registry.gc_tuning import reduce_gc_frequency

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2


class _RootGroup(TyperGroup):
    """A group that allows two-word command names, so that `node` and `node backup` both run."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Resolve the first two of `args` as one command name if such a command exists."""
        if (name := " ".join(args[:2])) in self.commands:
            args = [name, *args[2:]]
        return super().resolve_command(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write the help as plain text, because importing Rich would dominate its run time."""
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, command.help or "") for name, command in self.commands.items()]
            )


app = typer.Typer(
    cls=_RootGroup,
    help="Train one fraud model across banks, on a ledger that an auditor can check.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, model_files, verify, chain, besu, hub, node, admin, access):
    app.add_typer(module.app)
app.add_typer(members.app, name="member")
app.add_typer(datasets.app, name="data")
app.add_typer(agreements.app, name="agreement")
app.add_typer(rounds.app, name="round")
app.add_typer(models.app, name="model")
app.add_typer(serving.app, name="serving")
app.add_typer(scoring.app, name="scoring")
app.add_typer(encrypted.app, name="encrypted")
app.add_typer(evaluations.app, name="evaluation")
app.add_typer(monitoring.app, name="monitor")
app.add_typer(monitoring.schedule_app, name="schedule")


def main() -> None:
    """Run the command in `sys.argv`. Exit with 1 after a failure and 2 after a usage error."""
    reduce_gc_frequency()
    try:
        app()
    except SystemExit, KeyboardInterrupt:
        raise
    except BaseException as error:  # A Polars panic does not derive from `Exception`.
        from pydantic import ValidationError

        from fedledger_registry.errors import (
            FedledgerError,
            InvalidArgumentError,
            InvalidInputError,
        )

        if isinstance(error, ValidationError):
            _exit_with_error(
                InvalidInputError.from_validation_error("An option", error), _EXIT_USAGE_ERROR
            )
        if isinstance(error, InvalidArgumentError):
            _exit_with_error(error, _EXIT_USAGE_ERROR)
        if isinstance(error, FedledgerError | OSError):
            _exit_with_error(error, _EXIT_FAILURE)
        if os.environ.get("FEDLEDGER_TRACEBACK"):
            raise
        # The exception's message is omitted, because a library may quote a customer's value in it.
        cause = f"Fedledger failed with an unexpected {type(error).__name__}."
        remedy = "Set FEDLEDGER_TRACEBACK=1 to print the traceback, and report it."
        _exit_with_error(FedledgerError(cause, remedy), _EXIT_FAILURE)


def _exit_with_error(error: Exception, exit_code: int) -> None:
    print(f"Error: {escape_unprintable(str(error))}", file=sys.stderr)
    sys.exit(exit_code)
