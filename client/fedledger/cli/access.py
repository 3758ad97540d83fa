"""`fedledger token` and `fedledger audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import BeforeOption, LimitOption
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger_node.schemas.access import IssuedToken

app = typer.Typer()
token_app = typer.Typer(help="Manage the tokens that give access to a node.", no_args_is_help=True)
app.add_typer(token_app, name="token")

_SECONDS_PER_DAY = 86_400

TokenOutputOption = Annotated[
    Path,
    typer.Option(
        "--out", dir_okay=False, help="Write the token to this file, readable only by you."
    ),
]


@remote_command(token_app, "issue")
def issue_token(
    client: Client,
    person: Annotated[
        str,
        typer.Argument(metavar="PERSON", help="The person or system responsible for the token."),
    ],
    roles: Annotated[
        list[str],
        typer.Option("--role", help="Grant this role: viewer, scorer, trainer, approver or admin."),
    ],
    output_file: TokenOutputOption,
    lifetime_days: Annotated[
        int | None,
        typer.Option(
            "--days",
            min=1,
            help="Let the token expire after this many days. By default it is valid until revoked.",
        ),
    ] = None,
) -> object:
    """Issue a token."""
    if output_file.exists():
        message = f"{output_file} exists, and may hold another token."
        raise typer.BadParameter(message, param_hint="--out")
    lifetime_seconds = lifetime_days and lifetime_days * _SECONDS_PER_DAY
    return _save_token(client.access.issue(person, roles, lifetime_seconds), output_file)


@remote_command(
    token_app, "list", ["id", "person", "roles", "issued_by", "expires_at", "revoked_at"]
)
def list_tokens(client: Client) -> object:
    """List the tokens, without their secrets."""
    return client.access.tokens()


@remote_command(token_app, "revoke")
def revoke_token(
    client: Client,
    token_id: Annotated[
        str, typer.Argument(metavar="TOKEN_ID", help="The token's id, from `token list`.")
    ],
) -> object:
    """Revoke a token immediately."""
    return client.access.revoke(token_id)


@remote_command(token_app, "sign-in", anonymous=True)
def sign_in(
    client: Client,
    user_name: Annotated[
        str, typer.Argument(metavar="NAME", help="Your user name in the LDAP directory.")
    ],
    output_file: TokenOutputOption,
) -> object:
    """Get a short-lived token with your LDAP user name and password."""
    password = typer.prompt("Password", hide_input=True, err=True)
    return _save_token(client.access.sign_in(user_name, password), output_file)


@remote_command(token_app, "sign-out")
def sign_out(client: Client) -> object:
    """Revoke your own token."""
    return client.access.sign_out()


@remote_command(app, "audit", ["number", "at", "person", "action", "status", "detail"])
def list_audit_entries(
    client: Client,
    limit: LimitOption = 100,
    before: BeforeOption = None,
    person: Annotated[
        str | None, typer.Option("--person", help="List only this person's entries.")
    ] = None,
) -> object:
    """List the entries of a node's audit log, newest first."""
    return client.access.audit(limit, before, person)


def _save_token(issued: IssuedToken, output_file: Path) -> object:
    """Write the token's secret to `output_file`, and return its other fields for printing."""
    from fedledger_registry.storage.files import write_atomically

    write_atomically(output_file, issued.token.encode() + b"\n")
    return issued.model_dump(exclude={"token"})
