"""Time start-up and listing with 1,000 and 10,000 versions, and count the blocks of a round.

python -m benchmarks.ledger [--versions SMALL LARGE] [--only growth|blocks]
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.running import measure_seconds
from fedledger_deploy.chain.durable import DurableChain
from fedledger_node.model.file import MODEL_FILE_SUFFIX
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import UnsignedStatement
from tests.support.chain import Chain, DeployedConsortium, run_test_chain
from tests.support.networks import run_besu_emulator
from tests.support.processes import MODEL, Processes
from tests.support.waiting import wait_until

NODE_NAME = "bank-1"
HUB_NAME = "hub"
VERSIONS_PER_BATCH = 24
RESTART_COUNT = 3
PAGE_COUNT = 10
CATCH_UP_TIMEOUT_SECONDS = 1200


def publish_versions(
    deployed: DeployedConsortium, agreement_id: int, version_count: int, model_directory: Path
) -> None:
    """Add versions to the ledger, each with a single-bank round and a promotion.

    Args:
        deployed: The consortium, whose only member signs the statements.
        agreement_id: The agreement of the rounds.
        version_count: The total number of versions to reach.
        model_directory: The node's directory, which gets a placeholder file for each version.
    """
    ledger = deployed.ledger
    signer = deployed.members[0].signer
    while (model := (state := ledger.sync()).get_model(MODEL)).version_count < version_count:
        statements = []
        deadline = ledger.get_time() + 600
        for index in range(min(VERSIONS_PER_BATCH, version_count - model.version_count)):
            round_id = len(state.rounds) + index + 1
            version_number = model.version_count + index + 1
            content = b"%d" % version_number
            digest = compute_sha256(content)
            (model_directory / (digest + MODEL_FILE_SUFFIX)).write_bytes(content)
            statements += [
                kinds.ProposeRound(agreement_id, "{}", deadline, deadline),
                kinds.Join(round_id, digest, digest),
                kinds.Push(round_id, digest, digest),
                kinds.Promote(MODEL, version_number, digest, model.epoch + index),
            ]
        unsigned_statements = (
            UnsignedStatement(state.domain, statement, signer.address, nonce, deadline, state.head)
            for nonce, statement in enumerate(statements, state.get_next_nonce(signer.address))
        )
        ledger.relay(*map(signer.sign, unsigned_statements))
    # Only version 1 has a real model file, so it must be the champion that the node loads.
    deployed.submit_as(1, state.vote(kinds.Promote, MODEL, 1))


def time_operations(processes: Processes, version_count: int) -> dict[str, float]:
    """Return the seconds of each operation, on a ledger with `version_count` versions.

    The node and the hub are stopped before and after this call. They are forked with their
    libraries preloaded, because a constant import time would lower the ratios.
    """
    node_directory = NodeDirectory(processes.directory / NODE_NAME)

    def start_node() -> None:
        assert processes.start(NODE_NAME).models.versions(MODEL)[0].number == version_count

    def start_hub() -> None:
        processes.start_hub(HUB_NAME)

    def time_restart(name: str, start_process: Callable[[], None]) -> float:
        processes.kill(name)
        return measure_seconds(start_process)

    def start_node_and_catch_up() -> None:
        serving = processes.start(NODE_NAME).serving
        wait_until(
            lambda: processes.banks.ledger.state.head in node_directory.last_head_file.read_text(),
            CATCH_UP_TIMEOUT_SECONDS,
        )
        wait_until(
            lambda: [deployment.version for deployment in serving.all()] == [1],
            CATCH_UP_TIMEOUT_SECONDS,
        )

    catch_up_seconds = measure_seconds(start_node_and_catch_up)
    node_start_durations = []
    listing_durations = []
    for _ in range(RESTART_COUNT):
        node_start_durations.append(time_restart(NODE_NAME, start_node))
        list_versions = partial(processes.clients[NODE_NAME].models.versions, MODEL, 100)
        # Pages do not overlap, because repeated versions would be served from the node's cache.
        for page in range(1, PAGE_COUNT):
            before = version_count * page // PAGE_COUNT + 1
            listing_durations.append(measure_seconds(partial(list_versions, before)))
    processes.kill(NODE_NAME)

    # Give the hub the node's checkpoint, so that it does not have to catch up as well.
    for suffix in ("", "-wal"):
        shutil.copy(f"{node_directory.ledger_checkpoint}{suffix}", processes.directory / HUB_NAME)
    start_hub()
    hub_start_durations = [time_restart(HUB_NAME, start_hub) for _ in range(RESTART_COUNT)]
    processes.kill(HUB_NAME)
    return {
        "node catch-up after downtime": catch_up_seconds,
        "node start, until its first listing": statistics.median(node_start_durations),
        "listing 100 versions": statistics.median(listing_durations),
        "hub start": statistics.median(hub_start_durations),
    }


def report_growth(directory: Path, version_counts: list[int]) -> None:
    """Print each operation's time at the two `version_counts`, and their ratio."""
    results = []
    with run_test_chain(directory / "chain") as chain, Processes(directory) as processes:
        processes.create_consortium([Identity()], chain=chain)
        processes.train(5)
        processes.kill(NODE_NAME)
        processes.kill(HUB_NAME)
        agreement_id = processes.banks.create_agreement(max_rounds=version_counts[-1])
        model_directory = NodeDirectory(directory / NODE_NAME).model_files
        for version_count in version_counts:
            publish_versions(processes.banks, agreement_id, version_count, model_directory)
            results.append(time_operations(processes, version_count))
    small_count, large_count = version_counts
    print(f"{'versions':40}{small_count:>10,}{large_count:>10,}  ratio (target 2, except catch-up)")
    for name, small_seconds in results[0].items():
        large_seconds = results[1][name]
        print(
            f"{name:40}{1000 * small_seconds:7.1f} ms{1000 * large_seconds:7.1f} ms  "
            f"{large_seconds / small_seconds:.2f}"
        )
    chain_seconds = measure_seconds(lambda: DurableChain(directory / "chain").close())
    print(f"The embedded chain starts in {chain_seconds:.1f} s.")


def report_blocks_per_round(directory: Path) -> None:
    """Print the number of blocks from proposal to publication, with a block every two seconds."""
    with run_besu_emulator(block_seconds=2) as besu, Processes(directory) as processes:
        processes.create_consortium([Identity() for _ in range(3)], chain=Chain(besu.url, None))
        rpc = RpcProvider(besu.url)
        block_counts = []
        for _ in range(2):
            start_block = int(rpc("eth_blockNumber"), 16)
            version_number = processes.train(100).version
            version = processes.banks.ledger.sync().get_version(MODEL, version_number)
            receipt = rpc("eth_getTransactionReceipt", version.published.transaction)
            block_counts.append(int(receipt["blockNumber"], 16) - start_block)
    print(f"With a block every 2 s, rounds of 100 trees took {block_counts} blocks (target: 5).")


def main() -> None:
    """Run both measurements, or the one that `--only` names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, nargs=2, default=[1_000, 10_000])
    parser.add_argument("--only", choices=["growth", "blocks"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.only != "blocks":
            report_growth(Path(directory, "growth"), options.versions)
        if options.only != "growth":
            report_blocks_per_round(Path(directory, "blocks"))


if __name__ == "__main__":
    main()
