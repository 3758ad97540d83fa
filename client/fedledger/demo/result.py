"""The result of a demo run: its JSON schema and its text summary."""

import shlex

from pydantic import BaseModel, ConfigDict, Field

from fedledger.output import escape_unprintable, print_table
from fedledger_deploy.local.consortium import LocalNode


class AveragePrecisions(BaseModel):
    """The average precision of the global model and of each bank's own, on all test rows."""

    model_config = ConfigDict(serialize_by_alias=True)

    global_model: float = Field(serialization_alias="global")
    alone: list[float]


class Timings(BaseModel):
    """Durations in seconds."""

    total: float
    published: float
    """The time from the command's start to the version's publication."""
    round: float
    """The time from the round's proposal to the version's publication."""


class DemoResult(BaseModel):
    """The output of `fedledger demo --json`."""

    digest: str
    model_file: str
    task_file: str
    evidence_file: str
    report_file: str
    consortium: str
    simulated: bool
    rows: list[int]
    """The number of training rows at each bank."""
    average_precision: AveragePrecisions
    seconds: Timings
    transactions: dict[str, str]
    nodes: list[LocalNode]
    pages_url: str | None = None
    """With `--keep-running`, a link that opens the first node's pages, signed in."""


def print_summary(result: DemoResult, nodes_running: bool) -> None:
    """Print `result` as text, including the nodes' addresses if `nodes_running`."""
    precision = result.average_precision
    bank_rows = [
        (
            f"{node.name} alone (XGBoost)",
            f"{row_count:,}",
            f"{own_precision:.3f}",
            f"{precision.global_model - own_precision:+.3f}",
        )
        for node, row_count, own_precision in zip(
            result.nodes, result.rows, precision.alone, strict=True
        )
    ]
    global_row = ("global model", f"{sum(result.rows):,}", f"{precision.global_model:.3f}", "")
    print()
    print_table(
        ["", "training rows", "average precision", "gain from joining"], [*bank_rows, global_row]
    )
    print(f"\nThe round took {result.seconds.round:.1f} s. Its transactions on the chain:")
    for step, transaction in result.transactions.items():
        print(f"  {step:<12}{transaction}")
    print(
        escape_unprintable(
            f"\nModel   {result.model_file}\nDigest  {result.digest}\nTask    {result.task_file}"
        )
    )
    print(escape_unprintable(f"Report  {result.report_file}"))
    print("\nThe banks promoted the model, and attested the evidence. To check it as an auditor:")
    verify_command = [
        "fedledger",
        "verify",
        result.evidence_file,
        "--consortium",
        result.consortium,
    ]
    print(escape_unprintable(f"  {shlex.join(verify_command)}"))
    if nodes_running:
        print(f"\nThis link opens the first bank's pages for an hour:\n  {result.pages_url}")
        print("\nThe nodes serve until Ctrl-C:")
        for node in result.nodes:
            print(
                escape_unprintable(f"  {node.name}  {node.url}/docs  token in {node.token_file}"),
                flush=True,
            )
