"""`fedledger verify`."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.network import add_client_options
from fedledger.cli.options import JsonOption

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig

app = typer.Typer()


def _parse_consortium_id(text: str) -> str:
    if not re.fullmatch("(0x)?[0-9a-f]{64}", text.lower()):
        raise typer.BadParameter("A consortium's id is 64 hex digits.")
    return text.lower().removeprefix("0x")


def _parse_timestamp(text: str) -> float:
    """Convert the ISO 8601 time `text`, in UTC unless it has an offset, to Unix time."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            "Write the time like 2031-03-03 or 2031-03-03T14:00+01:00."
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


@app.command("verify")
@add_client_options
def verify_evidence_file(
    client_config: ClientConfig,
    evidence_file: Annotated[
        Path, typer.Argument(metavar="EVIDENCE", help="The file from `fedledger model evidence`.")
    ],
    expected_id: Annotated[
        str | None,
        typer.Option(
            "--consortium",
            parser=_parse_consortium_id,
            metavar="ID",
            help="Require the evidence to be of the consortium with this id.",
        ),
    ] = None,
    at_timestamp: Annotated[
        float | None,
        typer.Option(
            "--at",
            parser=_parse_timestamp,
            metavar="TIME",
            help="Report the champions at this ISO 8601 time, in UTC unless it has an offset.",
        ),
    ] = None,
    consortium_file: Annotated[
        Path | None,
        typer.Option(
            "--chain",
            metavar="CONSORTIUM_FILE",
            help="Also compare the evidence with this consortium's live chain.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Verify evidence offline, and report who trained and approved each version."""
    from fedledger_registry.errors import NotFoundError
    from fedledger_registry.evidence.archive import check_limits
    from fedledger_registry.evidence.report import build_report
    from fedledger_registry.evidence.verify import verify
    from fedledger_registry.ledger.consortium import Consortium

    if not evidence_file.is_file():
        raise NotFoundError(f"There is no evidence at {evidence_file}.", "Check the path.")
    consortium = Consortium.load(consortium_file) if consortium_file else None
    check_limits(1, evidence_file.stat().st_size)
    expected_id = expected_id or (consortium.id if consortium else None)
    verified = verify(evidence_file.read_bytes(), expected_id)
    report = build_report(verified, at_timestamp)
    if consortium:
        from fedledger_registry.ledger.client import Ledger

        with Ledger(consortium, client_config) as ledger:
            report.newer_on_chain = verified.count_newer_statements(ledger.sync())
    print(report.model_dump_json() if as_json else "\n".join(report.format_lines()))
