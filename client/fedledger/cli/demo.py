"""`fedledger demo`."""

import signal
import sys
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from fedledger.cli.options import (
    DEFAULT_FAMILY,
    AggregationOption,
    EpsilonOption,
    FamilyOption,
    JsonOption,
    MappingOption,
    SettingsOption,
    parse_settings,
)

app = typer.Typer()


@app.command("demo")
def start_demo(
    # An option takes one value, so the files after the first in `--data A B C` arrive here.
    extra_data_files: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    data_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--data",
            metavar="FILE...",
            help="Train on the transactions in these files. By default they are simulated.",
        ),
    ] = None,
    label_column: Annotated[
        str | None, typer.Option("--label", help="Read from this column whether a row is fraud.")
    ] = None,
    test_file: Annotated[
        Path | None,
        typer.Option("--test", help="Test on this file. The default is the last 30% of the rows."),
    ] = None,
    time_column: Annotated[
        str | None, typer.Option("--time", help="Read each row's time from this column.")
    ] = None,
    card_column: Annotated[
        str | None, typer.Option("--card", help="Read the card from this column.")
    ] = None,
    task_file: Annotated[
        Path | None,
        typer.Option(
            "--task", help="Read the task from this TOML file. By default it is inferred."
        ),
    ] = None,
    mapping_file: MappingOption = None,
    bank_count: Annotated[
        int,
        typer.Option(
            "--banks",
            min=1,
            max=50,
            help="Divide the rows among this many banks. 1 gives the pooled reference model.",
        ),
    ] = 5,
    family: FamilyOption = DEFAULT_FAMILY,
    mode: Annotated[
        str | None,
        typer.Option(
            "--mode",
            help="Train in joint or averaged mode. The default is joint, or averaged with a "
            "robust --aggregation.",
        ),
    ] = None,
    aggregation: AggregationOption = None,
    epsilon: EpsilonOption = None,
    settings: SettingsOption = None,
    output_directory: Annotated[
        Path,
        typer.Option(
            "--dir", file_okay=False, help="Create each run's directory in this directory."
        ),
    ] = Path("fedledger-demo"),
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Keep the nodes running until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Start a chain, a hub and several banks on this machine, and train one model together."""
    from fedledger_deploy.local.consortium import LocalConsortium

    start_time = perf_counter()
    parameters = parse_settings(settings)
    data_options = (
        extra_data_files,
        label_column,
        test_file,
        time_column,
        card_column,
        task_file,
        mapping_file,
    )
    if not data_files and any(data_options):
        raise typer.BadParameter("Name the files to train on.", param_hint="--data")
    if data_files and not (label_column or task_file):
        raise typer.BadParameter("Name the label column, or give --task.", param_hint="--label")

    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda signal_number, _: sys.exit(128 + signal_number))
    with LocalConsortium() as consortium:
        from fedledger.demo.inputs import DemoSource
        from fedledger.demo.pages import create_sign_in_link
        from fedledger.demo.result import print_summary
        from fedledger.demo.run import run_demo
        from fedledger_node.learning.averaging.robust import MIN_UPDATES
        from fedledger_node.training.plan import HOMOMORPHIC, Plan
        from fedledger_registry.errors import InvalidInputError

        mode = mode or ("joint" if aggregation in (None, HOMOMORPHIC) else "averaged")
        try:
            plan = Plan.create(family, mode, parameters, aggregation, budget=1 if epsilon else None)
        except InvalidInputError as error:
            raise typer.BadParameter(str(error)) from None
        if bank_count == 2 and not plan.updates_visible:
            message = (
                "Each of two banks could derive the other's input from a sum. Use 1, or 3 or more."
            )
            raise typer.BadParameter(message, param_hint="--banks")
        if bank_count < MIN_UPDATES and plan.robust_rule:
            message = f"A robust rule needs {MIN_UPDATES} banks or more."
            raise typer.BadParameter(message, param_hint="--banks")
        files = [*(data_files or ()), *(extra_data_files or ())]
        source = DemoSource(
            files, test_file, label_column, time_column, card_column, task_file, mapping_file
        )
        result = run_demo(
            consortium, source, plan, epsilon, bank_count, output_directory, start_time
        )
        if keep_running:
            result.pages_url = create_sign_in_link(result.nodes[0])
            # Installed before the result is printed, since a caller may signal right after it.
            for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(stop_signal, lambda *_: sys.exit())
        if as_json:
            print(result.model_dump_json(), flush=True)
        else:
            print_summary(result, keep_running)
        while keep_running:
            signal.pause()
