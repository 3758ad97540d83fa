"""`fedledger encrypted`."""

from typing import TYPE_CHECKING

import typer

from fedledger.cli.model_files import (
    print_missing_history_warning,
    reject_input_overwrite,
    write_scores,
)
from fedledger.cli.options import (
    HistoryOption,
    MappingOption,
    ModelArgument,
    NoHistoryOption,
    ScoresFileOption,
    TransactionsArgument,
)
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(help="Score at a node that cannot read the rows.", no_args_is_help=True)


@remote_command(app, "score")
def score_encrypted(
    client: Client,
    model: ModelArgument,
    transactions_file: TransactionsArgument,
    history_file: HistoryOption = None,
    has_no_history: NoHistoryOption = False,
    mapping_file: MappingOption = None,
    output_file: ScoresFileOption = None,
) -> None:
    """Write a CSV with each transaction's probability of fraud, in the input's order."""
    import polars as pl

    from fedledger_node.data.mapping import Mapping
    from fedledger_node.data.reading import read_table

    reject_input_overwrite(output_file, transactions_file, history_file, mapping_file)
    mapping = Mapping.load(mapping_file) if mapping_file else None
    encrypted_model = client.encrypted.open(model)
    task = encrypted_model.pipeline.task
    table = read_table(transactions_file, mapping, schema=task)
    history = read_table(history_file, mapping, schema=task) if history_file else table.clear()
    write_scores(pl.DataFrame({"score": encrypted_model.scores(table, history)}), output_file)
    if not (history_file or has_no_history):
        print_missing_history_warning(task)


@remote_command(app, "show")
def show_parameters(client: Client, model: ModelArgument) -> object:
    """Show the served version's CKKS parameters, or why it cannot be scored encrypted."""
    return client.encrypted.offer(model).model_dump(exclude={"pipeline"})
