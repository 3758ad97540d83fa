"""`fedledger member`: membership, votes on it, and key rotation."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(help="Manage the members of the consortium.", no_args_is_help=True)

MemberArgument = Annotated[str, typer.Argument(metavar="MEMBER", help="The member's name.")]
CardArgument = Annotated[
    Path,
    typer.Argument(
        metavar="CARD",
        exists=True,
        dir_okay=False,
        help="The public keys, received over a channel that you trust.",
    ),
]


@remote_command(app, "me")
def show_own_member(client: Client) -> object:
    """Show this node, and whether it can follow the ledger."""
    return client.members.me()


@remote_command(app, "list", ["name", "standing", "address"])
def list_members(client: Client) -> object:
    """List the members."""
    return client.members.all()


@remote_command(app, "apply")
def apply_for_membership(
    client: Client,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that this bank will have.")],
) -> object:
    """Apply for membership, with this node's keys."""
    return client.members.apply(name)


@remote_command(app, "applications", ["name", "address", "exchange_key"])
def list_applications(client: Client) -> object:
    """List the open applications."""
    return client.members.applications()


@remote_command(app, "motions", ["action", "member", "address", "url", "voters", "needed"])
def list_proposals(client: Client) -> object:
    """List the membership proposals that have not reached a majority yet."""
    return client.members.motions()


@remote_command(app, "admit")
def admit_member(client: Client, card_file: CardArgument) -> object:
    """Vote to admit the applicant with this card."""
    return _cast_vote(client, action="admit", **_read_card_fields(card_file))


@remote_command(app, "suspend")
def suspend_member(client: Client, member: MemberArgument) -> object:
    """Vote to suspend a member."""
    return _cast_vote(client, action="suspend", member=member)


@remote_command(app, "reinstate")
def reinstate_member(client: Client, member: MemberArgument) -> object:
    """Vote to end a suspension."""
    return _cast_vote(client, action="reinstate", member=member)


@remote_command(app, "remove")
def remove_member(client: Client, member: MemberArgument) -> object:
    """Vote to remove a member permanently."""
    return _cast_vote(client, action="remove", member=member)


@remote_command(app, "replace-keys")
def replace_keys(client: Client, card_file: CardArgument) -> object:
    """Vote to replace a member's lost keys with those in this card."""
    return _cast_vote(client, action="replace_keys", **_read_card_fields(card_file))


@remote_command(app, "replace-hub")
def replace_hub(
    client: Client,
    card_file: CardArgument,
    url: Annotated[str, typer.Argument(metavar="URL", help="The new hub's URL.")],
) -> object:
    """Vote to replace the hub with the one that has this card and URL."""
    return _cast_vote(
        client, action="replace_hub", address=_read_card_fields(card_file)["address"], url=url
    )


@remote_command(app, "rotate-keys")
def rotate_keys(
    client: Client,
    signer_address: Annotated[
        str | None,
        typer.Option("--signer-address", help="The address of the new key in the external signer."),
    ] = None,
) -> object:
    """Replace this bank's keys. Back up the keystore afterwards."""
    return client.members.rotate_keys(signer_address)


@remote_command(app, "leave")
def leave_consortium(
    client: Client,
    name: Annotated[str, typer.Argument(metavar="NAME", help="This bank's name, as confirmation.")],
) -> object:
    """Leave the consortium permanently."""
    return client.members.leave(name)


def _read_card_fields(path: Path) -> dict[str, str]:
    from fedledger_registry.identity import PublicIdentity

    identity = PublicIdentity.load(path)
    return {
        "member": identity.name,
        "address": identity.address,
        "exchange_key": identity.exchange_key,
    }


def _cast_vote(client: Client, **fields: str) -> object:
    from fedledger_node.schemas.members import MotionRequest

    return client.members.vote(MotionRequest.model_validate(fields))
