"""`fedledger serving`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fedledger.cli.options import LimitOption, ModelArgument, VersionArgument
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(
    help="Choose the versions that this bank serves. This works without the chain.",
    no_args_is_help=True,
)

_DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Print the result, and change nothing.")
]
_ExpectOption = Annotated[
    int | None, typer.Option(help="Fail unless this version, or none for 0, will be served.")
]
_ThresholdOption = Annotated[
    float | None,
    typer.Option(help="Alert at this score. The default is the current threshold's equivalent."),
]
_ForceOption = Annotated[
    bool, typer.Option("--force", help="Serve it even if it would refuse this bank's payments.")
]
_OptionalVersionArgument = Annotated[
    int | None, typer.Argument(metavar="[VERSION]", help="The version that this applies to.")
]


@remote_command(
    app, "list", ["model", "version", "champion", "pinned", "refused", "waiting", "warnings"]
)
def list_served_versions(client: Client) -> object:
    """List the served version of each model, and the versions that wait to replace it."""
    return client.serving.all()


@remote_command(app, "history", ["time", "version", "person"])
def list_serving_changes(client: Client, model: ModelArgument, limit: LimitOption = 100) -> object:
    """List the changes of the served version, newest first."""
    return client.serving.history(model, limit)


@remote_command(app, "pin")
def pin_version(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    threshold: _ThresholdOption = None,
    force: _ForceOption = False,
    dry_run: _DryRunOption = False,
) -> object:
    """Serve this version regardless of the champion."""
    return client.serving.pin(model, version, threshold=threshold, force=force, dry_run=dry_run)


@remote_command(app, "accept")
def accept_version(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    threshold: _ThresholdOption = None,
    force: _ForceOption = False,
    dry_run: _DryRunOption = False,
) -> object:
    """Let a waiting version take over now. Later promotions still apply."""
    return client.serving.accept(model, version, threshold=threshold, force=force, dry_run=dry_run)


@remote_command(app, "unpin")
def unpin_version(
    client: Client,
    model: ModelArgument,
    version: _OptionalVersionArgument = None,
    dry_run: _DryRunOption = False,
    expect: _ExpectOption = None,
) -> object:
    """Remove a pin or a stop, and follow the champion again."""
    return client.serving.unpin(model, version, dry_run=dry_run, expect=expect)


@remote_command(app, "refuse")
def refuse_version(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    dry_run: _DryRunOption = False,
    expect: _ExpectOption = None,
) -> object:
    """Never serve this version, even if it is the champion."""
    return client.serving.refuse(model, version, dry_run=dry_run, expect=expect)


@remote_command(app, "allow")
def allow_version(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    dry_run: _DryRunOption = False,
    expect: _ExpectOption = None,
) -> object:
    """Allow a refused version to be served again."""
    return client.serving.allow(model, version, dry_run=dry_run, expect=expect)


@remote_command(app, "roll-back")
def roll_back_served_version(
    client: Client,
    model: ModelArgument,
    version: _OptionalVersionArgument = None,
    dry_run: _DryRunOption = False,
    expect: _ExpectOption = None,
) -> object:
    """Refuse the served version, and immediately serve the previous one."""
    return client.serving.roll_back(model, version, dry_run=dry_run, expect=expect)


@remote_command(app, "stop")
def stop_serving(
    client: Client, model: ModelArgument, version: VersionArgument, dry_run: _DryRunOption = False
) -> object:
    """Stop the served version. The model's payments fail until `pin` or `unpin`."""
    return client.serving.stop(model, version, dry_run=dry_run)


@remote_command(app, "default")
def set_default_model(
    client: Client,
    model: ModelArgument,
    dry_run: _DryRunOption = False,
    expect: _ExpectOption = None,
) -> object:
    """Score the requests that name no model with this one."""
    return client.serving.set_default(model, dry_run=dry_run, expect=expect)


@remote_command(app, "preview-vote")
def preview_vote(
    client: Client,
    model: ModelArgument,
    action: Annotated[
        Literal["promote", "roll-back", "revoke"],
        typer.Argument(metavar="ACTION", help="The vote."),
    ],
    version: VersionArgument,
) -> object:
    """Show what this bank would serve if a vote carried. No vote is cast."""
    return client.serving.preview_vote(
        model, "roll_back" if action == "roll-back" else action, version
    )
