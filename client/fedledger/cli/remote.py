"""The connection options and the output of commands that call a node's REST API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedledger.cli.network import add_client_options
from fedledger.cli.options import Command, JsonOption, with_option_group
from fedledger.output import print_result

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger_registry.http.settings import ClientConfig

_HELP_PANEL = "The node"


@dataclass(frozen=True)
class _RemoteOptions:
    node_url: str
    token_file: Path | None
    client_config: ClientConfig
    as_json: bool

    def create_client(self, anonymous: bool) -> Client:
        """Return a client of the node. It sends the token from `token_file` unless `anonymous`."""
        from fedledger.client import Client

        if not (anonymous or (self.token_file and self.token_file.exists())):
            raise typer.BadParameter("Name the file with your token.", param_hint="--token-file")
        return Client(self.node_url, None if anonymous else self.token_file, self.client_config)


@add_client_options
def _collect_remote_options(
    client_config: ClientConfig,
    node_url: Annotated[
        str,
        typer.Option(
            "--node",
            envvar="FEDLEDGER_NODE",
            help="Call the node at this URL.",
            rich_help_panel=_HELP_PANEL,
        ),
    ] = "http://127.0.0.1:8700",
    token_file: Annotated[
        Path | None,
        typer.Option(
            "--token-file",
            envvar="FEDLEDGER_TOKEN_FILE",
            dir_okay=False,
            help="Read your token from this file.",
            rich_help_panel=_HELP_PANEL,
        ),
    ] = None,
    as_json: JsonOption = False,
) -> _RemoteOptions:
    return _RemoteOptions(node_url, token_file, client_config, as_json)


def remote_command(
    app: typer.Typer,
    name: str,
    columns: Sequence[str] = (),
    *,
    anonymous: bool = False,
    print_text: Callable[[Any], None] | None = None,
) -> Callable[[Command], Command]:
    """Return a decorator that registers a function as a command that calls a node.

    The function receives a connected `Client` as `client`, and its result is printed.

    Args:
        app: The command group.
        name: The command's name.
        columns: The fields to print as table columns if the result is a list.
        anonymous: Whether the command runs without a token.
        print_text: A function that prints the result instead, unless `--json` is given.
    """

    def register(function: Command) -> Command:
        @wraps(function)
        def run_command(client: _RemoteOptions, **arguments: Any) -> None:
            options = client  # The options take the position of `client` in the signature.
            with options.create_client(anonymous) as connected_client:
                result = function(client=connected_client, **arguments)
            if print_text and not options.as_json:
                print_text(result)
            else:
                print_result(result, options.as_json, columns)

        command = with_option_group("client", _collect_remote_options)(run_command)
        app.command(name)(command)
        return function

    return register
